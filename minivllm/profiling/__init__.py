"""The profiler: where a run's time goes, and how near it comes to the machine's limits."""
