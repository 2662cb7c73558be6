"""`minivllm plan`: how many replicas, with which options, meet latency objectives."""
