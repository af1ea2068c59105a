"""Reads the rows of a table in any syntax, by the user's settings, and records each choice in a plan."""
