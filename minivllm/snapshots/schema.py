"""What our snapshots add to PyTorch's. docs/memory.md gives the meanings."""

METADATA_KEY = "minivllm"
METADATA_VERSION = 1
OBJECTS = "(Python objects)"  # In place of a function's name, which tracemalloc does not keep.
ENGINE_COUNTS = (
    *("weight_bytes", "kv_cache_bytes", "block_bytes", "total_blocks"),
    *("owned_blocks", "cached_blocks", "free_blocks", "orphaned_blocks"),
    *("running_requests", "waiting_requests"),
)
