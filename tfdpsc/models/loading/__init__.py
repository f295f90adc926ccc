"""Reads a user's model from a file or a function, and copies it."""
