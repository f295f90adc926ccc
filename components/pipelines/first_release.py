"""Checks that the first release did not make, for the artifacts that it left."""

import logging

from tfdpsc.components.orchestration.inputs import GivenData
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import standard
from tfdpsc.components.pipelines.finished import Finished, changed_training_flags
from tfdpsc.components.pipelines.run_state import RunState, stored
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
        if held_out and not held_out.properties.get("repeats"):  # Those were charged in sequence.
            rows = Rows.of(held_out.split("calibration"))
            if rows.overlap_with(Rows.of(examples.split("train"))):
                raise InputError(
                    "The held-out data repeats the training data, so the stated ε is too low for "
                    "those records. Calibrate on records that training has not seen."
                )
        if runner.get(state.budget)["family"] in ("imported", "backbone"):
            from tfdpsc.models.network import adaptable_layers
            from tfdpsc.training import provenance

            layers = adaptable_layers(runner.get(state.models[0]).network())
            records = [examples.split(name) for name in examples.hashed_splits if layers]
            provenance.require_public(layers, records, runner.get(state.schema).schema)
    except InputError as error:
        if not all(map(runner.is_cached, state.ends())):
            raise
        _LOG.warning("Do NOT share this model. %s", error)


def refuse_frame_read_anew(runner: Runner, data: GivenData, settings: Settings) -> None:
    """Stops what may be a rerun from paying again, where a DataFrame is now read differently.

    A frame is known by its values as they are read, and the first release misread some dates,
    labels and categories. Its numbers were read as they are now.
    """
    last, frame = Finished.find(runner.output_dir), data.dataset.train
    if last is None or not isinstance(frame.x, dict):
        return
    examples = stored(last.state.examples)
    is_known = runner.is_cached(standard.example_gen(data, settings, edition=1))
    if examples.edition > 1 or is_known or changed_training_flags(last.settings, settings):
        return
    columns = stored(last.state.schema).schema.columns
    then = [examples.split(name) for name in examples.hashed_splits]
    now = frame.take(frame.has_label)
    if ([c.name for c in columns], sum(map(len, then))) == (list(frame.x), len(now)) and all(
        sorted(now.column(c.name)) == sorted(cell for part in then for cell in part.column(c.name))
        for c in columns
        if c.type == "number"
    ):
        raise InputError(
            f"{runner.output_dir} holds a run on what may be this very table, from a release that "
            "read some dates and labels differently. Open that run for free with `tfdpsc.load`, "
            "or train again, which is a new spend, in another `output_dir`."
        )
