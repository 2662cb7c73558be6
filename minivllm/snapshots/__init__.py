"""Writes memory snapshots in PyTorch's schema, of a CPU as of a GPU."""
