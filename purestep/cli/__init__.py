"""The commands. Each is a module of its name, with two functions.

`add_flags(parser)` declares the command's flags, and `run(arguments)` does its work and returns an `Output`.
A command imports whatever loads torch or NumPy inside its functions, so that `--help` answers at once.
"""
