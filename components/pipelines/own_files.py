"""Wires the files beside --data, which can change without training again."""

import dataclasses
import logging
from pathlib import Path

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.held_out import HeldOutGen, TestGen
from tfdpsc.components.orchestration.component import Input
from tfdpsc.components.orchestration.inputs import GivenData, GivenFile
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pate.student import PublicCheck
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.data.source import Source

_LOG = logging.getLogger(__name__)


def ways_to_read(
    data: Source | GivenData, settings: Settings, earlier_test_data: str | None
) -> list[tuple[Source | GivenData, Settings]]:
    """Lists how a model on this data may have been split. The first is for a new training.

    A calibration file takes the place of the default calibration fraction, whose records then go
    to training.
    """
    splits, sources = [settings], [data]
    if settings.held_out.calibration_data and settings.fractions.calibration_fraction is None:
        fractions = dataclasses.replace(settings.fractions, calibration_fraction=0.0)
        splits.insert(0, dataclasses.replace(settings, fractions=fractions))
    if isinstance(data, Source):
        earlier = (
            earlier_test_data if earlier_test_data and Path(earlier_test_data).exists() else None
        )
        others = dict.fromkeys(test for test in (None, earlier) if test != data.test_data)
        sources += [dataclasses.replace(data, test_data=test) for test in others]
    return [(source, split) for source in sources for split in splits]


def attach(
    runner: Runner, state: RunState, data: Source | GivenData, settings: Settings, has_test: bool
) -> RunState:
    """Reads the files that are given, as the training data was read. It needs no training file."""
    if not isinstance(data, Source):
        return state
    if data.test_data and not has_test:
        test = TestGen(training_examples=state.examples, test=GivenFile(data.test_data, data))
        state = dataclasses.replace(state, own_test=runner.get(test.outputs["examples"]))
    if path := settings.held_out.calibration_data:
        if settings.fractions.calibration_fraction:
            _LOG.warning(
                "With --calibration_data, nothing reads the --calibration_fraction held out."
            )
        held_out = HeldOutGen(training_examples=state.examples, held_out=GivenFile(path, data))
        state = dataclasses.replace(state, held_out=runner.get(held_out.outputs["examples"]))
    return state


def with_public_data(
    runner: Runner, state: RunState, data: Source | GivenData, settings: Settings
) -> RunState:
    """Names --public_data in the report and, before a spend, refuses one that is not public."""
    if not all(map(runner.is_cached, state.ends())):
        is_protected = "calibration" not in settings.public.public
        held_out = (state.held_out,) if state.held_out and is_protected else ()
        require_public_data(runner, state.examples, held_out, data, settings)
    return dataclasses.replace(state, has_public_data=True)


def require_public_data(
    runner: Runner,
    examples: Input[Examples],
    held_out: tuple[Input[Examples], ...],
    data: Source | GivenData,
    settings: Settings,
) -> None:
    """Refuses --public_data that repeats protected records."""
    path = str(settings.public.public_data)
    public = (
        dataclasses.replace(data, data=path, test_data=None, schema=None)
        if isinstance(data, Source)
        else Source(path)
    )
    check = PublicCheck(examples=examples, public=public, held_out=held_out, for_student=False)
    runner.get(check.outputs["description"])
