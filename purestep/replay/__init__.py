"""Checks a run by computing its steps again. `replay.py` is the entry point."""
