import numpy as np
import pandas as pd
import pytest

from tfdpsc.data.overlap import Overlap, Rows
from tfdpsc.data.source import dataset_from_memory


def verdict(new, old):
    new, old = (Rows.of(dataset_from_memory(x, np.arange(len(x)) % 2).train) for x in (new, old))
    return new.overlap_with(old)


@pytest.mark.parametrize("top", [1, 255])
@pytest.mark.parametrize(
    "convert", [np.float32, np.float64, lambda x: x / 255, lambda x: x * np.float32(1 / 255)]
)
def test_arrays_are_compared_by_value(convert, top):
    x = np.random.default_rng(0).integers(0, top + 1, (400, 8, 8), np.uint8)
    assert verdict(convert(x[:50]), x[:300]) == verdict(x[:50], convert(x[:300])) == Overlap.PLAIN
    assert verdict(convert(x[300:]), x[:300]) == Overlap.NONE


def test_tables_are_compared_by_value():
    generator, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=300)
    old = pd.DataFrame({"n": range(300), "v": generator.random(300), "day": days, "ward": "A"})
    old["flag"] = old["n"] % 2 == 0
    new = pd.DataFrame(
        {
            "n": [f"{n}.0" for n in old["n"]],
            "v": old["v"].astype(np.float32),
            "day": days.strftime("%d %b %Y 00:00"),
            "ward": "a",
            "flag": old["flag"].astype(int),
        }
    )
    assert verdict(new[:50], old[:200]) == Overlap.PLAIN
    assert verdict(new[200:], old[:200]) == Overlap.NONE


@pytest.mark.parametrize("kinds", [8, 300, 3000, 30_000, 10**6])
def test_chance_repeats_pass(kinds):
    generator = np.random.default_rng(0)
    for new, old in [(30, 3000), (1000, 3000), (3000, 300)] * 10:
        even, skewed = generator.integers(0, kinds, new + old), generator.zipf(1.3, new + old)
        for x in (even, skewed % kinds):
            rows = (Rows(part, frozenset()) for part in (x[:new], x[new:]))
            assert not Rows.overlap_with(*rows)


def test_copies_among_many_equal_rows_are_beyond_chance():
    generator = np.random.default_rng(0)
    x = generator.integers(0, 3000, (3000, 1))
    assert verdict(x[:500], x) == Overlap.BEYOND_CHANCE
    twice = np.repeat(generator.random((1500, 1)), 2, axis=0)
    assert verdict(twice[:600:2], twice) == Overlap.BEYOND_CHANCE
