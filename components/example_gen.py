"""Reads the data, and splits it by a keyed hash."""

import dataclasses
import logging
import secrets
from pathlib import Path

import numpy as np

from tfdpsc import files
from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.orchestration.component import Component, Job, Properties
from tfdpsc.components.orchestration.inputs import GivenData
from tfdpsc.data import splits
from tfdpsc.data.checks import findings
from tfdpsc.data.records import Records, save_records
from tfdpsc.data.source import Fractions, Source, read_dataset
from tfdpsc.privacy import sampling
from tfdpsc.privacy.randomness import Randomness, seed_for

_LOG = logging.getLogger(__name__)
EDITION = 3
_COSTLY_UNLABELLED_SHARE = 0.1


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ExampleGen(Component):
    """Reads the data, and divides its units into the training, calibration and test splits.

    N counts every unit. A row with no label is in no split, and so contributes nothing.

    With `by_rank`, for replace-one adjacency, a secret permutation places the units: a hash of the
    content would move a replaced unit to another split. Batches of a fixed size need a split of a
    fixed size, so unlabelled units then keep their places, with a weight of zero.

    `edition` rises when the reading or its checks change. Splits of an earlier one serve only a
    training that is paid for. Public and made-up records are read at edition 1, with no checks.
    `declarations` are keys of `findings.DECLARATIONS`.
    """

    OUTPUTS = {"examples": Examples}
    ACTIVITY = "Reading the data"

    data: Source | GivenData
    fractions: Fractions
    insecure_seed: int | None = None
    by_rank: bool = False
    edition: int = 1
    picture_shape: tuple[int, ...] | None = None
    declarations: tuple[str, ...] = ()

    def run(self, job: Job) -> Properties:
        folder, data = job.folders["examples"], self.data
        if isinstance(data, Source):
            dataset = read_dataset(data, job.scratch, self.picture_shape)
        else:
            dataset = data.dataset
        if self.edition == EDITION:
            findings.require_none(findings.of_dataset(dataset, self.declarations))
        records = dataset.train
        num_units = splits.count_units(records) + dataset.left_out
        _warn_of_unlabelled(records, num_units)
        edges = self.fractions.edges(
            num_units, dataset.test is not None, dataset.declared.kind == "table"
        )
        key = Randomness(seed_for(self.insecure_seed, "split")).key()
        files.write_json(folder / "key.json", {"key": key.hex()}, files.OWNER_ONLY)
        if self.by_rank:
            records = splits.with_blank_units(records, dataset.left_out)
            positions = sampling.ranked_positions(num_units, key)[splits.unit_index(records)]
        else:
            positions = splits.unit_positions(records, key)
        for name, (low, high) in edges.items():
            rows = (low <= positions) & (positions < high) & (records.has_label | self.by_rank)
            if name == "test" and dataset.test is not None:
                save_all(dataset.test, folder / "Split-test")
            else:
                save_records(records, rows, folder / f"Split-{name}")
            if name == "train":
                np.save(folder / "train_positions.npy", positions[rows])
        properties = {
            "edition": self.edition,
            "num_units": num_units,
            "unit": "record" if records.groups is None else "person",
            "partition": secrets.token_hex(16),
            "edges": edges,
            "declared": dataset.declared.to_json(),
            "public_facts": [
                *dataset.public_facts,
                *map(findings.DECLARATIONS.get, self.declarations),
            ],
            "declarations": self.declarations,
        }
        return {"examples": properties}


def save_all(records: Records, folder: Path) -> None:
    save_records(records, np.arange(len(records)), folder)


def _warn_of_unlabelled(records: Records, num_units: int) -> None:
    labelled = records.has_label
    count = labelled.sum() if records.groups is None else len(set(records.groups[labelled]))
    if count < (1 - _COSTLY_UNLABELLED_SHARE) * num_units:
        _LOG.warning(
            "%d of the %d %s have no label. They count in N and take up places in each batch, "
            "which costs accuracy. Remove them from the data, or label them.",
            *(num_units - count, num_units, "records" if records.groups is None else "people"),
        )
