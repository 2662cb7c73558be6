"""The requests of a benchmark: synthetic, from prompts, or from a trace."""
