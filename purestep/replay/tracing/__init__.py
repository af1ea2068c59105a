"""Hashes what each operator of a step reads and writes, to find the first one that isn't repeatable."""
