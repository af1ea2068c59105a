"""Runs Hugging Face language and vision-language models, so that several answers share one prompt.

`answering.py` is the entry point. It scores and samples answers either through the model's own `forward`
(`unpacked_path.py`) or with each prompt read once (`packed_path.py`), as a run's `FastPaths` say.
"""
