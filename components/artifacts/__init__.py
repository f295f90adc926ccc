"""The kinds of artifact that steps hand to each other, each with the ways to read it."""
