"""Decodes and augments images, and reads or caches their features."""
