"""`LLMEngine`: starts a model, and carries each request from its prompt to its output."""
