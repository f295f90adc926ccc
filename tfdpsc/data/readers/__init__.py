"""One reader for each kind of file or folder, and the choice among them."""
