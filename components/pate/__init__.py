"""The steps of PATE."""
