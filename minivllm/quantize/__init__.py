"""Makes quantised checkpoints: calibration, the methods, and each layer's sensitivity."""
