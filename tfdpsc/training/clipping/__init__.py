"""Per-example gradients, clipped and summed: the half of DP-SGD that comes before the noise.

To review the sensitivity bound, read in this order:

    types.py                  what an engine takes, gives and promises
    clip.py                   the clipping itself
    per_example_gradients.py  how gradients are held, and their norms
    unit_loss.py              one unit's loss, with no other unit in sight
    dropout_seeds.py          one unit's random draws
    vectorized.py             one unit's backward pass, mapped over a chunk
    vectorizer.py             the graphs that must be mapped by a loop
    chunks.py                 a batch of any size as chunks of one size

These import nothing else of this package. `engines.py` hands them the chunk sizes of `sizing.py`
and the layer rules of `ghost/`, where a fault can cost speed or accuracy but not the bound. It
then holds the engine to `self_test.py`, on the device at hand.
"""
