"""Records from a file of their own: what they are charged, and when they may be public."""

import dataclasses
import logging
from typing import Annotated

from tfdpsc.components.example_gen import has_own_test, nominal_size, save_all, split_of
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties, Takes
from tfdpsc.components.orchestration.inputs import GivenData, GivenRecords
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines.run_state import Graph
from tfdpsc.data import splits
from tfdpsc.data.overlap import Overlap, Rows
from tfdpsc.data.source import Source, read_dataset
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# Hashed splits lie in [0, 1). Every held-out set takes [1, 2), so any two compose in sequence.
_BESIDE, _END = 1.0, 2.0
_REPEATS = {
    "train": "repeats the training data far beyond chance, so that it is charged in sequence with "
    "training, and its certificate may be optimistic",
    "calibration": "repeats the data's own calibration split, so that it is charged in sequence "
    "with any release from that split",
}


def hashed_splits(examples: Artifact) -> list[str]:
    """Names the splits that are random parts of the private data."""
    return [name for name in examples["edges"] if nominal_size(examples, name) > 0]


def calibration_rows(examples: Artifact) -> float:
    """Returns the public size of the calibration split of `ExampleGen` or `HeldOutGen`."""
    is_held_out = examples["edges"]["calibration"][1] == _END
    return float(examples["num_units"]) if is_held_out else nominal_size(examples, "calibration")


@dataclasses.dataclass(frozen=True, eq=False)
class HeldOutGen(Component):
    """Takes calibration records that the user has kept apart from the training data.

    Plain copies of training records are refused. Otherwise the split's part stretches over each
    hashed split that it repeats, and its public facts say so.

    Attributes:
        held_out: Records, or the training data's source with their file as its `test_data`.
    """

    OUTPUTS = {"examples": "Examples"}
    ACTIVITY = "Reading the held-out data"

    training_examples: Annotated[Input, Takes("Examples")]
    held_out: GivenRecords | Source

    def run(self, job: Job) -> Properties:
        training = job.artifact(self.training_examples)
        if isinstance(self.held_out, Source):
            dataset = read_dataset(self.held_out, job.scratch)
            assert dataset.test is not None
            records, left_out = dataset.test, dataset.test_left_out
        else:
            records, left_out = self.held_out.records, 0
        if (records.groups is not None) != (training["unit"] == "person"):
            raise InputError("Give `groups` for both the training and the held-out data, or none.")
        if not records.has_label.any():
            raise InputError("The held-out data has no labels. Add one for each record.")
        rows = Rows.of(records)
        found = {name: rows.overlap_with(Rows.of(split_of(training, name))) for name in _REPEATS}
        if found["train"] is Overlap.PLAIN:
            raise InputError(
                "The held-out data repeats the training data. That voids the certificate and "
                "charges those records twice. Calibrate on records that training has not seen."
            )
        save_all(records, job.folders["examples"] / "Split-calibration")
        repeated = next((name for name in found if found[name]), None)
        low, relation = _BESIDE, f"shares no {training['unit']} with the training data"
        if repeated:
            low, relation = training["edges"][repeated][0], _REPEATS[repeated]
        properties = {
            "num_units": splits.count_units(records) + left_out,
            "unit": training["unit"],
            "partition": training["partition"],
            "edges": {"calibration": (low, _END)},
            "repeats": repeated,
            "public_facts": [f"the size of the held-out calibration set, and that it {relation}"],
        }
        return {"examples": properties}


@dataclasses.dataclass(frozen=True, eq=False)
class PublicSplitCheck(Component):
    """Refuses a public split that repeats any protected one."""

    OUTPUTS = {"description": "PublicDescription"}
    ACTIVITY = "Checking the public splits"

    examples: Annotated[Input, Takes("Examples")]
    held_out: Annotated[tuple[Input, ...], Takes("Examples")]
    public: tuple[str, ...]

    def run(self, job: Job) -> Properties:
        examples = job.artifact(self.examples)
        private = [Rows.of(split_of(examples, name)) for name in hashed_splits(examples)]
        homes = {"calibration": job.artifact(self.held_out[0])} if self.held_out else {}
        homes |= {"test": examples} if has_own_test(examples) else {}
        own = {name: Rows.of(split_of(home, name)) for name, home in homes.items()}
        private += [rows for name, rows in own.items() if name not in self.public]
        for name in self.public:
            if own[name].overlap_with(*private):
                raise InputError(
                    f"The {name} data is declared public, but it repeats protected records, which "
                    "would lose their protection. Give data that is really public, or do not "
                    "declare it so."
                )
        return {}


def wire_held_out(examples: Input, data: Source | GivenData, settings: Settings) -> Input | None:
    """Wires the reading of --calibration_data, if it was given."""
    path = settings.held_out.calibration_data
    if path is None or not isinstance(data, Source):
        return None
    return HeldOutGen(examples, dataclasses.replace(data, test_data=path)).outputs["examples"]


def public_splits(runner: Runner, graph: Graph, settings: Settings) -> set[str]:
    """Returns the splits that are declared public and come from a file of their own.

    Raises:
        InputError: One of them repeats protected records.
    """
    public = set(settings.public.public)
    if graph.held_out is None:
        public.discard("calibration")
    if "test" in public and not has_own_test(runner.get(graph.examples)):
        public.discard("test")
    if public:
        held_out = (graph.held_out,) if graph.held_out else ()
        check = PublicSplitCheck(graph.examples, held_out, tuple(sorted(public)))
        runner.get(check.outputs["description"])
    return public


def warn_still_protected(split: str) -> None:
    _LOG.warning(
        "The %s split stays protected. Only records from a file of their own can be public: give "
        "--%s_data%s.",
        *(split, split, " or, in Python, x and y" if split == "calibration" else ""),
    )


def warn_of_repeats(examples: Artifact) -> None:
    """Tells the owner, before the spend, of a charge in sequence."""
    if repeated := examples.properties.get("repeats"):
        _LOG.warning(
            "The held-out data %s. That can take ε above --epsilon. Calibrate on new records to "
            "avoid it.",
            _REPEATS[repeated],
        )
