"""Checks that the first release did not make, for the artifacts that it left."""

import logging

from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.data.overlap import Rows
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)


def recheck(runner: Runner, state: RunState) -> None:
    """Refuses to spend more on what would be refused today. Of what is paid for, it only warns."""
    examples = runner.get(state.examples)
    if examples.edition > 1 or not all(map(runner.is_cached, state.models)):
        return
    try:
        held_out = runner.get(state.held_out) if state.held_out else None
        if held_out and "repeats" not in held_out.properties:
            rows = Rows.of(held_out.split("calibration"))
            if rows.overlap_with(Rows.of(examples.split("train"))):
                raise InputError(
                    "The held-out data repeats the training data, so the stated ε is too low for "
                    "those records. Calibrate on records that training has not seen."
                )
        if runner.get(state.budget)["family"] in ("imported", "backbone"):
            from tfdpsc.models.preprocessing import adaptable_layers
            from tfdpsc.training import provenance

            layers = adaptable_layers(runner.get(state.models[0]).network())
            records = [examples.split(name) for name in examples.hashed_splits if layers]
            provenance.require_public(layers, records, runner.get(state.schema).schema)
    except InputError as error:
        if not all(map(runner.is_cached, state.ends())):
            raise
        _LOG.warning("Do NOT share this model. %s", error)
