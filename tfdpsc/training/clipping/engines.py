"""Chooses and builds the engine that sums the clipped gradients of a batch.

Every engine runs the model on one unit at a time, as far as the model can tell, so no layer can
carry one unit's data into another's gradient. They differ in how they hold those gradients:

    layerwise   ghost clipping for kernels, which are rarely multiplied out; the rest in full
    vectorized  everything in full
    tfp         a Jacobian, clipped by tensorflow-privacy
"""

import keras

from tfdpsc import errors
from tfdpsc.models.error_text import cause_of
from tfdpsc.models.keras_internals import pfor
from tfdpsc.training.clipping import sizing, tfp, vectorized
from tfdpsc.training.clipping.ghost import layer_rules
from tfdpsc.training.clipping.types import Batch, ClippedSum, Engine, Loss, RowSource
from tfdpsc.training.clipping.unit_loss import UnitLoss
from tfdpsc.training.settings import ENGINE_NAMES

__all__ = ["Batch", "ClippedSum", "Engine", "Loss", "RowSource", "make_engine"]


def make_engine(
    name: str,
    model: keras.Model,
    loss: Loss,
    clip_norm: float | None,
    *,
    rows_per_unit: int,
    target_width: int,
    chunk_size: int | None = None,
    expected_batch_size: float | None = None,
) -> Engine:
    """Builds an engine and runs it once on synthetic data, so that it fails now or not at all.

    Args:
        name: One of `ENGINE_NAMES`.
        model: Built, with one input [rows, ...] and one output [rows, width]. Its variables are
            read at every call and never written.
        loss: Gives each row's loss.
        clip_norm: The bound on each unit's gradient, or None for no clipping.
        rows_per_unit: The second axis of every batch.
        target_width: The last axis of every batch's targets.
        chunk_size: Units in one compiled call. By default it follows the model and the device.
        expected_batch_size: The public mean number of units. It only tunes the chunk size.

    Raises:
        InputError: A setting is wrong, or the engine cannot run this model.
    """
    errors.require_choice("engine", name, ENGINE_NAMES)
    errors.require_count("rows_per_unit", rows_per_unit)
    if clip_norm is not None:
        errors.require_positive("l2_norm_clip", clip_norm)
    if chunk_size is not None:
        errors.require_count("chunk_size", chunk_size)
    if expected_batch_size is not None:
        errors.require_positive("batch_size", expected_batch_size)
    unit = UnitLoss(model, loss, rows_per_unit, target_width)

    for candidate in ("layerwise", "vectorized") if name == "auto" else (name,):
        try:
            with pfor.quiet():
                if candidate == "tfp":
                    return tfp.build(unit, clip_norm, chunk_size)
                rules = layer_rules.recording if candidate == "layerwise" else None
                backward = vectorized.BackwardPass(unit, rules)
                chunking = sizing.chunking(backward, chunk_size, expected_batch_size)
                return vectorized.build(candidate, backward, clip_norm, chunking)
        except errors.InputError as error:
            raise errors.InputError(f"The model {model.name!r} is not safe. {error}") from None
        except Exception as error:  # A user's layer may raise anything.
            failure = error
    cure = (
        "Check that the model runs with training=True inside a tf.function."
        if name in ("auto", "vectorized")
        else "Use --engine=auto."
    )
    raise errors.InputError(
        f"The {candidate} engine cannot train the model {model.name!r}: {cause_of(failure)} {cure}"
    ) from failure
