"""One module for each mode of `minivllm bench`."""
