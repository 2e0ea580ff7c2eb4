"""Turning schedule rows into jobs, and code and other schedulers into rows."""
