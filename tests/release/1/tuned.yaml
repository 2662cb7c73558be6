schema_version: 1
block_size: 8
num_kv_blocks: 128
