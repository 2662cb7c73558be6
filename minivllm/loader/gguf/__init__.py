"""GGUF files, made to look like the checkpoints of transformers that they came from."""
