"""From a checkpoint to a decoder. `spec`, `families`, `scheme` and `checkpoint` load no torch."""
