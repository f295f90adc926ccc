"""Data in memory has the same cache key on NumPy 1 and 2. The hashes are from NumPy 1.26."""

import numpy as np
import pandas as pd

from tfdpsc.components.inputs import MemoryData, MemoryInputs
from tfdpsc.data.reading import read
from tfdpsc.data.source import InMemory

X = np.arange(24, dtype=np.float32).reshape(12, 2) / 7
FRAME = pd.DataFrame({"dose": X[:, 0], "ward": list("abc") * 4, "visits": np.arange(12)})


def test_the_keys_are_those_of_the_first_stack():
    y = np.arange(12) % 2
    keys = [MemoryData(read(InMemory(x, y))).fingerprint() for x in (X, FRAME)]
    keys += [MemoryInputs(x).fingerprint() for x in (FRAME, {"dose": X[:, 0]})]
    assert [key[:8] for key in keys] == ["61357a50", "9d44e4a1", "ae6625b8", "04fe38bc"]


def test_large_float32_values_have_one_key_and_are_still_found_by_their_earlier_one():
    large = np.float32([3e9, 1.5e12, 2e6, 4e20])
    dataset = read(InMemory(pd.DataFrame({"v": large}), [0, 1, 0, 1]))
    assert dataset.records.x["v"].tolist() == ["3000000000", "1500000000000", "2000000", "4e+20"]
    assert dataset.earlier().records.x["v"][0] == str(large[0]).removesuffix(".0")
