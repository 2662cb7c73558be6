"""Requests, blocks, the scheduler and the step loop. Plain Python: nothing here loads torch."""
