"""A public data set with its test split."""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np

from tfdpsc.data import splits
from tfdpsc.data.discovery.noisy_schema import discover_schema
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import Source, read_dataset
from tfdpsc.privacy.charge import Reason, exact_counts
from tfdpsc.privacy.randomness import Randomness

_HELD_OUT = 0.15


@dataclasses.dataclass(frozen=True, eq=False)
class StudyData:
    """A public data set, split for training and testing, with a schema found without noise.

    Attributes:
        fingerprint: Stands for the content in the names of cached results.
    """

    fingerprint: str
    schema: Schema
    train: Records
    test: Records

    @classmethod
    def read(cls, source: Source, validation: bool, scratch: Path) -> "StudyData":
        dataset = read_dataset(source, scratch)
        if validation:
            dataset = dataclasses.replace(dataset, test=None)
        return cls.of(dataset, f"{source.fingerprint()}/{validation}")

    @classmethod
    def of(cls, dataset: Dataset, fingerprint: str) -> "StudyData":
        """Holds out the same rows every time, where there is no test split."""
        train, test = dataset.train, dataset.test
        if test is None:
            is_held_out = splits.unit_positions(train, bytes(32)) < _HELD_OUT
            train, test = train.take(~is_held_out), train.take(is_held_out)
        randomness = Randomness("study")
        exact = exact_counts(Reason.PUBLIC_DATA)
        schema = discover_schema(train, dataset.declared, exact, len(train), randomness)
        return cls(hashlib.sha256(fingerprint.encode()).hexdigest(), schema, train, test)

    def labels(self, records: Records) -> np.ndarray:
        assert records.labels is not None
        return self.schema.label_indices(records.labels)
