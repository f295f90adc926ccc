"""Per-example gradients, clipped and summed: the half of DP-SGD that comes before the noise.

To review the sensitivity bound, read in this order:

    gradients.py   how gradients are held, their norms, and the clipping itself
    unit_loss.py   one unit's loss and random draws, with no other unit in sight
    chunks.py      one unit's backward pass, mapped over a batch in chunks of one size

These import nothing else of this package. `engines.py` hands them chunk sizes and the ghost
clipping of `layer_rules.py` (Li et al., 2022), where a fault can cost speed or accuracy but not the
bound. It then tests the engine on the device at hand.
"""
