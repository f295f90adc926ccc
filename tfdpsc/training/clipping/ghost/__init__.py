"""Ghost clipping: gradient norms from activations and output gradients (Li et al., 2022)."""
