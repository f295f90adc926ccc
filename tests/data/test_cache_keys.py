"""Data in memory keeps the cache keys of the first release, so a finished run stays finished."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pytest

from tfdpsc.components.inputs import MemoryData
from tfdpsc.data.reading import read
from tfdpsc.data.source import InMemory

_FLOATS = [1.234, -0.0, 1e-5, 1.5e16, 123456789012.5, np.nan, np.inf, 0.1 + 0.2, 3.0, 9.9999e-5]
_TIMES = pd.date_range("2024-01-30", periods=10, freq="36h")
_TEXTS = [" a  b", 'say "x"', "Zürich", "e\u0301", "", None, "NA", "back\\slash", "\x7f\x01", "😀"]
_TYPED = [1.234, 7, True, None, "x", b"y", decimal.Decimal("1.250"), datetime.date(2024, 1, 2)]
_SPELLED = ["10%", "$1,234.50", "1,234", "31/01/2024", "1/2/24 1:05 PM", "3 Sept. 2021", "+2.5%"]
# Written out, since the last bits of a power differ between processors.
_RANDOM = [1.2573022109339328e-06, -0.00013210486329130188, 0.0640422650443282, 1.049001171530397]
_RANDOM += [-535.6693731611109, 36159.505490948475, 13040000.451301372, 947080963.1292422]
_RANDOM += [-70373523580.69926, -12654214710460.525]

COLUMNS = {
    "floats": {"a": _FLOATS, "b": np.float32(_FLOATS), "c": _RANDOM, "d": np.float32(_RANDOM)},
    "integers": {"a": np.arange(-5, 5), "b": np.arange(10, dtype="u8") + np.uint64(2**63)},
    "blanks": {
        "a": pd.array([None, *range(9)], "Int64"),
        "b": pd.array(_FLOATS, "Float32"),
        "c": pd.array([None, True] * 5, "boolean"),
        "d": [None] * 10,
        "e": pd.array(_FLOATS, "float32[pyarrow]"),
    },
    "booleans": {"a": [True, False] * 5},
    "dates": {
        "a": [*_TIMES[:9], pd.NaT],
        "b": _TIMES.tz_localize("UTC"),
        "c": _TIMES.date,
        "d": _TIMES - _TIMES[1] + pd.Timedelta("125ms"),
        "e": _TIMES + pd.Timedelta("1500ms"),
    },
    "categoricals": {
        "a": pd.Categorical(_TEXTS),
        "b": pd.Categorical([1, 2] * 5),
        "c": pd.Categorical([1.125, None] * 5),
    },
    "texts": {"a": _TEXTS, "b": pd.array(_TEXTS, object), "c": [*_TYPED, pd.NA, 2.5]},
    "spelled": {"a": [*_SPELLED, "<5", "007", "2024/1/5T07:08:09"]},
}
RELEASED_KEYS = {
    "floats": "36ce632180cfa8ba",
    "integers": "d98814aa8e104514",
    "blanks": "07dc26fa41637c54",
    "booleans": "be38681a8e483118",
    "dates": "13abd0d5838a22e2",
    "categoricals": "bffd72b856c80f33",
    "texts": "f52c2baa8e88c3d9",
    "spelled": "4086f6e715db8bc2",
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_frame_has_its_released_key(kind):
    dataset = read(InMemory(pd.DataFrame({**COLUMNS[kind], "y": [0.0, 1.0] * 5}), "y"))
    assert MemoryData(dataset).fingerprint()[:16] == RELEASED_KEYS[kind]


def test_texts_and_a_frame_in_doubt_have_their_released_keys():
    texts = read(InMemory(["a b", "c"], [0, 1]))
    frame = read(InMemory({"v": ["1,234", "1,5"], "d": ["1/2/24", "1/13/24"]}, [0, 1]))
    assert frame.records.doubts
    keys = [MemoryData(dataset).fingerprint()[:16] for dataset in (texts, frame)]
    assert keys == ["24e7b8de6247879b", "52e27f399c90b8de"]
