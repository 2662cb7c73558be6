"""Compares memory snapshots. Nothing here loads torch."""
