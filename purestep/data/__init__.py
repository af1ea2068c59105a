"""Turns files into examples.

A CSV file of captions takes this way from its path to a batch. Each file's docstring points to the next.

1. `dataset.py`: `Data` holds the settings, and `Data.load` calls the next four in turn.
2. `formats/readers.py` chooses the reader and the files.
3. `tables/table.py` reads a file's rows, whatever its columns are called.
4. `formats/caption_formats.py` turns the rows into an entry for each image, with its captions.
5. `hold_out.py` divides the entries into train, val and test.
6. `purestep/tasks/common/image_examples.py` turns the examples of a step into tensors.

`passages.py` and `corpus.py` take the place of `Data.load` for the tasks on text alone.
"""
