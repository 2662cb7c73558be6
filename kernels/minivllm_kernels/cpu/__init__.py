"""The C kernels, and the Python that checks and packs their arguments."""
