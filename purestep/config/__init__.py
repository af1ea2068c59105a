"""Builds an experiment from gin files.

`gin_syntax` reads the files into a `Config`, `gin_registry` knows what their names stand for, `references`
follows the bindings from the experiment down, and `build` checks them and builds the `Experiment`.
"""
