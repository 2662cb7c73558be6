"""Loads any OpenAI-compatible server. It imports no torch."""
