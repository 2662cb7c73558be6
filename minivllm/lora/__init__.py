"""What a caller says of LoRA adapters, at the import path that vLLM has."""
