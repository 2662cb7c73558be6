"""Checks a machine and an install. Each finding comes with its fix."""
