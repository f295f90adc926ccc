"""Checks of what ε assumes about the data. `findings.py` lists them."""
