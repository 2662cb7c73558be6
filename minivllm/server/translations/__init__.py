"""The routes that are a chat completion in other words: /v1/responses and /v1/messages."""
