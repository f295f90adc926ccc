"""The privacy report: writing it, putting it into words, and verifying it."""
