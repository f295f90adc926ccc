"""Engines that sum the clipped gradients of a batch.

Every engine runs the model on one unit at a time, as far as the model can tell, so no layer can
carry one unit's data into another's gradient. They differ in how they hold those gradients:

    layerwise   kernels as factors that are rarely multiplied out; the rest in full
    vectorized  everything in full
    tfp         a Jacobian, clipped by tensorflow-privacy

To review the guarantee, read `clip.py`, `per_example_gradients.py` and `unit_loss.py`.
"""

import keras
import tensorflow as tf

from tfdpsc import errors
from tfdpsc.training.clipping import tfp, vectorized, vectorizer
from tfdpsc.training.clipping.types import Batch, ClippedSum, Engine, Loss, RowSource
from tfdpsc.training.clipping.unit_loss import UnitLoss

__all__ = ["ENGINES", "Batch", "ClippedSum", "Engine", "Loss", "RowSource", "make_engine"]

ENGINES = ("auto", "layerwise", "vectorized", "tfp")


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
    feature_shape: tuple[int, ...] | None = None,
) -> Engine:
    """Builds an engine and runs it once on synthetic data, so that it fails now or not at all.

    Turns TensorFloat-32 off for the process: with ten bits of precision in a GPU's products, a
    clipped gradient could exceed the clip norm.

    Args:
        name: One of `ENGINES`.
        model: Built, with one input [rows, ...] and one output [rows, width]. Its variables are
            read at every call and never written.
        loss: Gives each row's loss.
        clip_norm: The bound on each unit's gradient, or None for no clipping.
        rows_per_unit: The second axis of every batch.
        target_width: The last axis of every batch's targets.
        chunk_size: Units in one compiled call. By default it follows the model and the device.
        expected_batch_size: The public mean number of units. It only tunes the chunk size.
        feature_shape: One row's shape. Needed only if the model's input does not fix it.

    Raises:
        InputError: A setting is wrong, or the engine cannot run this model.
    """
    errors.require_choice("engine", name, ENGINES)
    errors.require_count("rows_per_unit", rows_per_unit)
    if clip_norm is not None:
        errors.require_positive("l2_norm_clip", clip_norm)
    if chunk_size is not None:
        errors.require_count("chunk_size", chunk_size)
    if expected_batch_size is not None:
        errors.require_positive("batch_size", expected_batch_size)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    unit = UnitLoss(model, loss, rows_per_unit, target_width, feature_shape)

    for candidate in ("layerwise", "vectorized") if name == "auto" else (name,):
        try:
            with vectorizer.quiet():
                if candidate == "tfp":
                    return tfp.build(unit, clip_norm, chunk_size)
                return vectorized.build(candidate, unit, clip_norm, chunk_size, expected_batch_size)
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
        f"The {candidate} engine cannot train the model {model.name!r}: {_cause(failure)} {cure}"
    ) from failure


def _cause(error: Exception) -> str:
    """The error on one line, without the terminal colours that Keras adds."""
    text = " ".join(str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").split())
    return f"{type(error).__name__}: {text[:400].rstrip('.')}."
