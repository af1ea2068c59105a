"""Takes up a stored run. `resume.py` is the entry point, and lists all that a resume compares."""
