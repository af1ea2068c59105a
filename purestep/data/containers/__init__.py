"""Files that hold many rows and their images: Parquet, saved `datasets` folders and tar files."""
