"""Reads each format of captions, labels and questions into one form. `readers.py` is the entry point."""
