"""The readers of files, folders and memory. `reading.py` lists them."""
