"""Utilities that need no torch: errors, files, tables and progress."""
