"""`minivllm record` puts this folder first on PYTHONPATH."""
