"""Turns a table's cells into records. `table.py` gives the order of the steps."""
