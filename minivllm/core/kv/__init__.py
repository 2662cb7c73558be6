"""The paged KV cache: blocks, prefix caching, eviction, swap and the shared store."""
