"""`bench counts`: the work that a run does, counted and never timed."""
