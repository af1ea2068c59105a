"""Tokenizes, masks and cuts text for the tasks."""
