"""Workloads, the harness that times them, and the peers that we compare with."""
