"""Runs the scheduler's plans on a device: inputs, KV memory, graphs and sampling."""
