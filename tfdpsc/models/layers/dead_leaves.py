"""Synthetic images of overlapping ellipses, whose edges and scales resemble those of real ones."""

import numpy as np

_LEAVES = 40


def dead_leaves(count: int, height: int, width: int, colours: int) -> np.ndarray:
    """Returns the same float32 images every time, [count, height, width, colours], in [0, 1]."""
    generator = np.random.RandomState(0)  # The legacy generator's stream is frozen.
    side = max(height, width)
    y, x = np.mgrid[:height, :width].astype(np.float32)

    def uniform(low: float, high: float) -> np.ndarray:
        return generator.uniform(low, high, (count, 1, 1)).astype(np.float32)

    def paint() -> np.ndarray:
        # Red, green and blue go together. Nothing is known about other channels.
        shade = generator.uniform(0.05, 0.95, (count, 1 if colours == 3 else colours, 1, 1))
        return np.clip(shade + generator.normal(0, 0.1, (count, colours, 1, 1)), 0, 1).astype("f")

    images = np.tile(paint(), (1, 1, height, width))
    for leaf in range(_LEAVES):  # Later leaves are smaller, and lie on top.
        long, short = (0.7 * side / (1 + leaf) ** 0.6 * uniform(0.4, 1.2) for _ in range(2))
        right, down, angle = x - uniform(0, width), y - uniform(0, height), uniform(0, np.pi)
        along = (right * np.cos(angle) + down * np.sin(angle)) / long
        across = (down * np.cos(angle) - right * np.sin(angle)) / short
        pixels_inside = (1 - np.sqrt(along**2 + across**2)) * np.sqrt(long * short)
        images += np.clip(pixels_inside + 0.5, 0, 1)[:, None] * (paint() - images)
    return images.transpose(0, 2, 3, 1)
