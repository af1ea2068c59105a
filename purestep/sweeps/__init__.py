"""Trains a grid of runs, each of which is an ordinary run folder."""
