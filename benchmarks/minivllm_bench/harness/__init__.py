"""Starts engines in worker processes, and times their runs."""
