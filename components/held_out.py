"""Records from a file of their own: what they are charged, and when they may be public."""

import dataclasses
import logging

from tfdpsc.components.artifacts.examples import HELD_OUT, Examples
from tfdpsc.components.artifacts.training import PublicDescription
from tfdpsc.components.example_gen import save_all
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties
from tfdpsc.components.orchestration.inputs import GivenFile, GivenRecords
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.data import splits
from tfdpsc.data.checks import findings
from tfdpsc.data.overlap import Rows
from tfdpsc.data.records import Records
from tfdpsc.data.source import read_like
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class HeldOutGen(Component):
    """Takes calibration records that the user has kept apart from the training data."""

    OUTPUTS = {"examples": Examples}
    ACTIVITY = "Reading the held-out data"

    training_examples: Input[Examples]
    held_out: GivenRecords | GivenFile
    is_separate: bool = False

    def run(self, job: Job) -> Properties:
        training = job.get(self.training_examples)
        if isinstance(self.held_out, GivenFile):
            records, left_out = _read(self.held_out, training, job, is_private=True)
        else:
            records, left_out = self.held_out.records, 0
        if (records.groups is not None) != (training["unit"] == "person"):
            raise InputError("Give `groups` for both the training and the held-out data, or none.")
        if not records.has_label.any():
            raise InputError("The held-out data has no labels. Add one for each record.")
        declarations = {*training.properties.get("declarations", ())}
        if self.is_separate or (
            isinstance(self.held_out, GivenFile) and self.held_out.flags.is_separate
        ):
            declarations.add("separate")
        findings.require_none(findings.of_records(records, training.declared(), declarations))
        save_all(records, job.folders["examples"] / "Split-calibration")
        relation = f"shares no {training['unit']} with the training data"
        facts = [f"the size of the held-out calibration set, and that it {relation}"]
        facts += [findings.DECLARATIONS[name] for name in sorted(declarations)]
        if isinstance(self.held_out, GivenFile):
            facts.append("the form of the held-out file, such as its encoding and separator")
        properties = {
            "num_units": splits.count_units(records) + left_out,
            "unit": training["unit"],
            "partition": training["partition"],
            "edges": {"calibration": HELD_OUT},
            "public_facts": facts,
        }
        return {"examples": properties}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TestGen(Component):
    """Takes test records for a model that was trained without them."""

    OUTPUTS = {"examples": Examples}
    ACTIVITY = "Reading the test data"

    training_examples: Input[Examples]
    test: GivenFile

    def run(self, job: Job) -> Properties:
        training = job.get(self.training_examples)
        records, left_out = _read(self.test, training, job, is_private=False)
        save_all(records, job.folders["examples"] / "Split-test")
        size = splits.count_units(records) + left_out
        edges = {"test": (1.0, 1.0)}
        return {"examples": {"num_units": size, "unit": training["unit"], "edges": edges}}


def require_apart(held_out: Examples, training: Examples) -> None:
    """Refuses held-out records that repeat a split whose records are charged already."""
    charged = (Rows.of(training.split(name)) for name in ("train", "calibration"))
    if Rows.of(held_out.split("calibration")).overlap_with(*charged):
        raise InputError(
            "The held-out data repeats the training data: it shares a person, or more rows or "
            "longer stretches of rows than chance explains. That voids the certificate and charges "
            "those records twice. Calibrate on records that training has not seen, or have "
            "--calibration_fraction hold some out."
        )


def from_memory(
    runner: Runner,
    training: Input[Examples],
    records: Records,
    column: str | None,
    is_separate: bool,
) -> Input[Examples]:
    """Wires held-out records. Stored ones serve again, unless their subgroups' `column` differs."""
    given = GivenRecords(records, column)
    same = HeldOutGen(
        training_examples=training, held_out=GivenRecords(records), is_separate=is_separate
    )
    if column in records.dropped:
        stored = GivenRecords(runner.get(same.outputs["examples"]).split("calibration"), column)
        if stored.fingerprint() != given.fingerprint():
            return dataclasses.replace(same, held_out=given).outputs["examples"]
    return same.outputs["examples"]


def _read(file: GivenFile, training: Examples, job: Job, is_private: bool) -> tuple[Records, int]:
    return read_like(file.path, training.declared(), file.flags, job.scratch, is_private)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PublicSplitCheck(Component):
    """Refuses a public split that repeats any protected one."""

    OUTPUTS = {"description": PublicDescription}
    ACTIVITY = "Checking the public splits"

    examples: Input[Examples]
    held_out: tuple[Input[Examples], ...]
    public: tuple[str, ...]
    test: Input[Examples]

    def run(self, job: Job) -> Properties:
        examples = job.get(self.examples)
        private = [Rows.of(examples.split(name)) for name in examples.hashed_splits]
        homes = {"calibration": job.get(self.held_out[0])} if self.held_out else {}
        homes |= {"test": job.get(self.test)} if job.get(self.test).has_own_test else {}
        own = {name: Rows.of(home.split(name)) for name, home in homes.items()}
        private += [rows for name, rows in own.items() if name not in self.public]
        for name in self.public:
            if own[name].overlap_with(*private):
                raise InputError(
                    f"The {name} data is declared public, but it repeats protected records, which "
                    "would lose their protection. Give data that is really public, or do not "
                    "declare it so."
                )
        return {}


def public_splits(runner: Runner, state: RunState, settings: Settings) -> set[str]:
    """Returns the splits that are declared public and come from a file of their own.

    Raises:
        InputError: One of them repeats protected records.
    """
    public = set(settings.public.public) - {"scaling"}
    if state.held_out is None:
        public.discard("calibration")
    if "test" in public and not runner.get(state.test_examples).has_own_test:
        public.discard("test")
    if public:
        held_out = (state.held_out,) if state.held_out else ()
        check = PublicSplitCheck(
            examples=state.examples,
            held_out=held_out,
            public=tuple(sorted(public)),
            test=state.test_examples,
        )
        runner.get(check.outputs["description"])
    return public


def warn_still_protected(split: str) -> None:
    _LOG.warning(
        "The %s split stays protected. Only records from a file of their own can be public: give "
        "--%s_data%s.",
        *(split, split, " or, in Python, x and y" if split == "calibration" else ""),
    )
