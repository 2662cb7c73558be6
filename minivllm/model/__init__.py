"""From a checkpoint to a decoder. What reads only config.json loads no torch."""
