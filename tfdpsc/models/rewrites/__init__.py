"""Changes to a model's graph that make it fit to train privately and to serve."""
