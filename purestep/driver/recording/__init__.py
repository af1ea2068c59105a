"""What training writes and says around the loop's steps. `recorder.py` is the entry point."""
