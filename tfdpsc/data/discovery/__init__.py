"""Learns, with noise, the classes and the column encodings that were not declared."""
