"""A model's decisions as arrays."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfdpsc.data.records import Records
from tfdpsc.data.schema import ModelInputs, Schema
from tfdpsc.training.features import input_blocks


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """One entry for each input row.

    Attributes:
        prediction: The class index, or −1 where the input is rejected.
        accepted: Whether `score` is at most the threshold.
        score: Lower is more confident.
        label: The class name, or "" where the input is rejected.
        probabilities: [rows, classes].
    """

    prediction: np.ndarray
    accepted: np.ndarray
    score: np.ndarray
    label: np.ndarray
    probabilities: np.ndarray

    @property
    def top_class(self) -> np.ndarray:
        """The likeliest class, also where the input is rejected."""
        return self.probabilities.argmax(axis=1)


def answer_all(
    decide: Callable[[ModelInputs], Mapping[str, Any]], records: Records, schema: Schema
) -> Predictions:
    """Runs a serving function over the records, block by block."""
    blocks = [decide(inputs) for inputs in input_blocks(records, schema)]
    blocks = blocks or [decide(schema.synthetic_inputs(1))]
    joined = {name: np.concatenate([b[name] for b in blocks])[: len(records)] for name in blocks[0]}
    joined["label"] = np.array([name.decode() for name in joined["label"]], dtype=object)
    return Predictions(**joined)
