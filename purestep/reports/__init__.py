"""Reports on runs, from their folders alone: a table, and a page."""
