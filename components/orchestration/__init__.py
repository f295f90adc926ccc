"""What a step is, and how steps are run, cached and paid for."""
