"""Turns files into examples.

To follow a CSV file of captions from `--data` to a batch, read these. They begin at the batch:

1. `purestep/tasks/captioning/cross_entropy.py`: `make_batch_fn` builds the batch, and tokenizes its captions.
2. `purestep/tasks/common/image_examples.py` turns a step's examples into tensors.
3. `dataset.py`: `Data.load` reads the annotations, checks their images, and divides them into splits.
4. `formats/readers.py` chooses the reader and the files.
5. `tables/table.py` gives a file's rows, whatever its columns are called.
6. `formats/caption_formats.py` turns the rows into an entry for each image, with its captions.

Where they call any other file, a comment says what comes back.
`passages.py` and `corpus.py` take the place of `Data.load` for the tasks on text alone.
"""
