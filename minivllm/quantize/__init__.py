"""Makes quantised checkpoints: calibration, the methods, and what each layer costs."""
