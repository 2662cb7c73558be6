"""The OpenAI-compatible server. Only `options` imports without the `serve` extra."""
