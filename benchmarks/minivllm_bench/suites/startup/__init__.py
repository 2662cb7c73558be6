"""`bench startup`: the time from the start of a process to its first token."""
