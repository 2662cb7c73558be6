"""Compares the engine with transformers, operation by operation."""
