"""Reads a table: the file, its header, its numbers and dates, and at last its records."""
