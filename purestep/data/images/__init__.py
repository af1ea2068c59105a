"""Finds, checks, decodes and augments images, and reads features that were computed beforehand."""
