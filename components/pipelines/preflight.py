"""What is tried, and what is said, before a run spends anything."""

import logging
from collections.abc import Sequence

from tfdpsc.components import held_out
from tfdpsc.components.orchestration.component import Channel, Input
from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import calibration, foresight, made_up, rehearsal
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.components.schema_gen import SchemaGen
from tfdpsc.data.schema import Schema
from tfdpsc.errors import UnmetError, reraise_shortage
from tfdpsc.evaluation import measurement

_LOG = logging.getLogger(__name__)


def check(
    runner: Runner,
    state: RunState,
    model: ModelSource | None,
    settings: Settings,
    exports: bool = False,
) -> None:
    """Refuses what cannot succeed, and warns of what may not. With no new spend it does nothing.

    Args:
        runner: The run's.
        state: All that is about to be paid for.
        model: None where the training is finished.
        settings: The run's.
        exports: Whether the command goes on to export. If not, a model that is trained already may
            be calibrated although it cannot be exported.

    Raises:
        InputError: Nothing can be learned, or the model fails on made-up rows.
        UnmetError: The target or the export is out of reach, or --strict met a warning.
    """
    if state.release is not None and not any(_have_begun(runner, state)):
        calibration.require_certifiable(runner, state, settings)
    look_ahead(runner, state, model, settings, exports)


def look_ahead(
    runner: Runner,
    state: RunState,
    model: ModelSource | None,
    settings: Settings,
    exports: bool,
) -> None:
    """Foresees and rehearses, if a training or a calibration is about to begin. See `check`."""
    if _have_begun(runner, state) != {False}:
        return
    planned, is_trained = runner.get(state.budget), all(map(runner.is_cached, state.models))
    warnings = []
    if is_trained:
        schema = runner.get(state.schema).schema
    else:
        outlook = _outlook(runner, state)
        for line in outlook.findings():
            _LOG.info("%s", line)
        warnings += outlook.warnings(model)
        schema = outlook.schema
        if outlook.discovers:
            schema = made_up.schema_like(schema, outlook.declared)
    if names := settings.reporting.report_by:
        measurement.divided(runner.get(state.test_examples).split("test"), schema, names)
    if state.release is not None:
        is_public = "calibration" in held_out.public_splits(runner, state, settings)
        warnings += foresight.target_warnings(
            settings.target,
            runner.get(state.calibration_examples).nominal_size("calibration"),
            0.0 if is_public else planned.budget.calibration.noise_multiplier,
        )
    _warn(warnings, settings)
    try:
        rehearsal.rehearse(runner, state, settings, schema)
    except rehearsal.NotServable as error:
        reraise_shortage(error)
        if exports or not is_trained:
            raise
        _warn([str(error)], settings)


def _have_begun(runner: Runner, state: RunState) -> set[bool]:
    """Says whether each spend of the next stage has begun.

    If one has, the run resumes, and to refuse it would only strand what it has paid.
    """
    charged = runner.account.own().entries

    def have_begun(sources: Sequence[Input], behind: Sequence[Input]) -> set[bool]:
        earlier = {entry.id for entry in runner.entries(*behind)}
        own = (entry for entry in runner.entries(*sources) if entry.id not in earlier)
        return {entry.started or entry.id in charged for entry in own}

    if all(map(runner.is_cached, state.models)):
        return have_begun(state.ends(), state.models)
    finished = [state.schema] if runner.is_cached(state.schema) else []
    return have_begun(state.models, finished)


def _outlook(runner: Runner, state: RunState) -> foresight.Outlook:
    examples, planned = runner.get(state.examples), runner.get(state.budget)
    declared, discovers = examples.declared(), not runner.is_cached(state.schema)
    if discovers:
        assert isinstance(state.schema, Channel) and isinstance(state.schema.producer, SchemaGen)
        classes = state.schema.producer.classes  # A model may fix them.
        declared = examples.declared(classes)
        schema: Schema = examples.exact_schema(classes)
    else:
        schema = runner.get(state.schema).schema
    return foresight.Outlook(
        examples, declared, schema, discovers, planned.budget, planned["family"]
    )


def _warn(warnings: list[str], settings: Settings) -> None:
    if warnings and settings.limits.strict:
        raise UnmetError(f"{' '.join(warnings)} With --strict, nothing was spent.")
    for warning in warnings:
        _LOG.warning("%s", warning)
