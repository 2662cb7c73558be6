"""The parts of a process's resident memory, which add up to all of it."""

RESIDENT_PARTS = {
    "weights": "Weights",
    "kv_pool": "KV pool, touched pages",
    "tensors": "Tensors",
    "python": "Python and NumPy",
    "kernels": "C kernels' buffers",
    "native": "C libraries",
    "files": "Mapped files",
    "freed": "Freed, but kept by the allocator",
    "recorder": "The recorder's own",
    "rest": "The rest",
}
RESIDENT_TOTALS = ("total_bytes", "peak_bytes", "kv_reserved_bytes", "untouched_bytes")
