"""From raw samples to metrics, intervals and verdicts."""
