"""Utilities that need no torch: errors, reading and writing files, the cache, tables and progress."""
