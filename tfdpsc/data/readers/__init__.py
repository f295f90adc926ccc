"""One reader for each kind of file that holds arrays or pictures, and the choice among them."""
