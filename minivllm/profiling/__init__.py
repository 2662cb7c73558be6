"""Where a run's time goes, and how near the machine's limits it comes."""
