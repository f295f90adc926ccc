"""Checks that a server can run an export, and that it decides as the offline model does."""
