"""Writes a SavedModel, and pushes it as the next version."""
