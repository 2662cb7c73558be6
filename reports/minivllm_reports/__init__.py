"""Turns records into tables, plots and pages."""
