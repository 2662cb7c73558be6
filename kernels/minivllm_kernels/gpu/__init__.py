"""The Triton kernels, and the Python that launches them."""
