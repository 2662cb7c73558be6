"""Past one process: shards of a model, their workers, and KV that engines share."""
