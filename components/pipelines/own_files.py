"""Wires --calibration_data and --test_data, which can change without training again."""

import dataclasses
import logging
from pathlib import Path

from tfdpsc.components.held_out import HeldOutGen, TestGen
from tfdpsc.components.orchestration.inputs import GivenData, GivenFile
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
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
