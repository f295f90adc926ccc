"""The steps wired together, and the files that a run leaves."""
