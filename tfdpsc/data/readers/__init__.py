"""The readers of files, folders and memory. `formats.py` lists them."""
