"""Reads each format of captions, labels and questions into one form."""
