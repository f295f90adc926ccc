"""Folders move between machines, whose `sinh`, `exp` and powers differ in their last bits."""

import hashlib
import math
from pathlib import Path

import numpy as np
import pytest

from tests.support import read
from tfdpsc.data import quantiles
from tfdpsc.errors import UnmetError
from tfdpsc.privacy.events import Gaussian
from tfdpsc.privacy.ledger import Account
from tfdpsc.privacy.pate import Aggregation
from tfdpsc.privacy.verification import verify
from tfdpsc.selection import noisy_counts
from tfdpsc.selection.noisy_counts import threshold_grid

# AVX-512 and plain code differ by a few parts in 1e16.
LAST_BITS = [-4e-15, -2e-16, 0, 2e-16, 4e-15]


def digest(values):
    return hashlib.sha256(np.asarray(values, "<f8").tobytes()).hexdigest()[:12]


@pytest.fixture(params=LAST_BITS)
def another_processor(request, monkeypatch):
    monkeypatch.setattr(np, "sinh", lambda x, sinh=np.sinh: sinh(x) * (1 + request.param))


def test_the_grids_are_the_same_everywhere(another_processor):
    assert digest(noisy_counts._edges()) == "e3ab75d4b086"
    assert digest(threshold_grid(1.0)) == "013b1ce011ac"


def test_the_edges_put_each_lead_in_the_bin_where_the_releases_counted_it(another_processor):
    """All but a lead of exactly ±30, on which the releases' processors did not agree."""
    released = 2 * np.sinh(np.linspace(-1, 1, 510)[255:] * np.arcsinh(15))
    released = np.concatenate([-released[::-1], released])
    nearest = released.astype(np.float32)
    leads = np.concatenate(
        [nearest, *(np.nextafter(nearest, end) for end in np.float32([-99, 99]))]
    )
    leads = leads[np.abs(leads) != 30]
    bins = [np.searchsorted(edges, leads) for edges in (noisy_counts.EDGES, released)]
    assert np.array_equal(*bins)


def test_discovery_counts_between_exact_powers_of_four():
    assert quantiles.EDGES["number"][51:].tolist() == [4**n / 4**20 for n in range(51)]


def test_a_pate_spend_stands_where_a_power_rounds_otherwise(first_release, monkeypatch):
    """One in a thousand differs in its last bit between processors with and without FMA."""
    vote = Aggregation(**read("pate/privacy.json")["pate"])
    (entry,) = [
        e for e in read("pate/ledger.json")["entries"] if e["spend"]["purpose"] == "labelling"
    ]
    sigma = vote.event.noise_multiplier

    monkeypatch.setattr(Aggregation, "event", Gaussian(math.nextafter(sigma, 0)))
    assert verify(Path("pate/serving/1")) and Account(Path("pate")).begin(entry["id"], vote)

    monkeypatch.setattr(Aggregation, "event", Gaussian(sigma * (1 - 1e-9)))
    with pytest.raises(UnmetError, match="labelling spend does not match"):
        verify(Path("pate/serving/1"))
    with pytest.raises(ValueError, match="was charged"):
        Account(Path("pate")).begin(entry["id"], vote)
