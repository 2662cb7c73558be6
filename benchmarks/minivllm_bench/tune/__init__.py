"""Chooses engine options by running the real scheduler on a virtual clock."""
