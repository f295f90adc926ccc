import numpy as np
import pandas as pd
import pytest

from tfdpsc.data import overlap
from tfdpsc.data.reading import read
from tfdpsc.data.source import InMemory


def verdict(new, old):
    new, old = (read(InMemory(x, np.arange(len(x)) % 2)).records for x in (new, old))
    return overlap.overlaps(new, [old])


@pytest.mark.parametrize("top", [1, 255])
@pytest.mark.parametrize(
    "convert", [np.float32, np.float64, lambda x: x / 255, lambda x: x * np.float32(1 / 255)]
)
def test_arrays_are_compared_by_value(convert, top):
    x = np.random.default_rng(0).integers(0, top + 1, (400, 8, 8), np.uint8)
    assert verdict(convert(x[:50]), x[:300]) and verdict(x[:50], convert(x[:300]))
    assert not verdict(convert(x[300:]), x[:300])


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
    assert verdict(new[:50], old[:200])
    assert not verdict(new[200:], old[:200])


@pytest.mark.parametrize("kinds", [8, 300, 3000, 30_000, 10**6])
def test_chance_repeats_pass(kinds):
    generator = np.random.default_rng(0)
    for new, old in [(30, 3000), (1000, 3000), (3000, 300)] * 10:
        even, skewed = generator.integers(0, kinds, new + old), generator.zipf(1.3, new + old)
        for x in (even, skewed % kinds):
            assert not is_copied(x[:new], x[new:])


def test_copies_among_many_equal_rows_are_beyond_chance():
    generator = np.random.default_rng(0)
    x = generator.integers(0, 3000, (3000, 1))
    assert verdict(generator.permutation(x[:500]), x)
    twice = np.repeat(generator.random((1500, 1)), 2, axis=0)
    assert verdict(generator.permutation(twice[:600:2]), twice)


def test_rare_rows_that_have_become_common_are_no_copies():
    generator = np.random.default_rng(0)
    old = np.r_[generator.integers(0, 50, 10_000), np.arange(50, 60)]
    assert not is_copied(generator.integers(0, 60, 3000), old)


def is_copied(new, old):
    return overlap._has_too_many_equal(new, old) or overlap._shares_a_stretch(new, old)


@pytest.mark.parametrize(("kinds", "length"), [(4, 4000), (16, 1000), (512, 200), (8192, 200)])
def test_a_copied_stretch_shows_in_its_order_however_common_its_rows(kinds, length):
    generator = np.random.default_rng(0)
    file, fresh = generator.integers(0, kinds, 20_000), generator.integers(0, kinds, 4000)
    split, stretch = file[generator.random(len(file)) < 0.85], file[7000 : 7000 + length]
    assert is_copied(np.insert(fresh, 1500, stretch), split)
    assert not is_copied(np.insert(fresh, 1500, generator.permutation(stretch)), split)


def panel(generator, size):
    """Each person has 24 visits in order, and one in ten is flagged."""
    group = np.repeat(generator.integers(0, 2, size // 24), 24)
    return 48 * group + 2 * (np.arange(len(group)) % 24) + (generator.random(len(group)) < 0.1)


ORDERS = {
    "sorted": lambda g, n: np.sort(g.integers(0, 512, n)),
    "sorted and sparse": lambda g, n: np.sort(g.integers(0, 8192, n)),
    "sorted and uneven": lambda g, n: np.sort(g.normal(0, 1000, n).astype(int)),
    "sorted by site": lambda g, n: np.sort(g.integers(0, 2000, (2, n // 2))).ravel(),
    "in runs": lambda g, n: np.repeat(g.integers(0, 8, n), g.geometric(0.2, n))[:n],
    "mostly one row": lambda g, n: g.integers(0, 20, n) * (g.random(n) < 0.05),
    "in a cycle": lambda g, n: np.resize([0, 0, 1, 0, 1, 1], n),
    "by visit": panel,
}


@pytest.mark.parametrize("order", ORDERS)
def test_an_order_that_honest_files_share_is_no_copy(order):
    generator = np.random.default_rng(0)
    for old, new in [(12_000, 3000), (3000, 600), (1000, 5000)] * 2:
        file, fresh = ORDERS[order](generator, old), ORDERS[order](generator, new)
        assert not is_copied(fresh, file[generator.random(len(file)) < 0.85])
