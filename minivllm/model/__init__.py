"""From a checkpoint to a decoder. Only `decoder`, `rope`, `weights` and `loader` load torch."""
