"""Chooses and builds the engine that sums the clipped gradients of a batch.

Every engine runs the model on one unit at a time, as far as the model can tell, so no layer can
carry one unit's data into another's gradient. They differ in how they hold those gradients:

    layerwise   ghost clipping for kernels, which are rarely multiplied out; the rest in full
    vectorized  everything in full
    tfp         a Jacobian, clipped by tensorflow-privacy
"""

import logging

import keras

from tfdpsc import errors
from tfdpsc.errors import cause_of
from tfdpsc.models import tf_internals
from tfdpsc.privacy import tf_privacy
from tfdpsc.training.clipping import self_test, sizing, tfp, vectorized
from tfdpsc.training.clipping.ghost import layer_rules
from tfdpsc.training.clipping.types import Batch, ClippedSum, Engine, Loss, RowSource
from tfdpsc.training.clipping.unit_loss import UnitLoss
from tfdpsc.training.settings import ENGINE_NAMES

__all__ = ["Batch", "ClippedSum", "Engine", "Loss", "RowSource", "make_engine"]

_LOG = logging.getLogger(__name__)
# The last resort: `vectorized`, but unit by unit and with no compiler.
_LOOP = "loop"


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
    """Builds an engine and tests it on made-up units, so that it fails now or not at all.

    An engine that runs but fails `self_test` gives way to the next, with a warning, even if it was
    asked for by name.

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
    if name == "tfp" and not tf_privacy.is_installed():
        raise errors.InputError(
            "--engine=tfp needs tensorflow-privacy, which installs only on Python 3.11 or older, "
            "so use --engine=auto, which gives the same update."
        )
    errors.require_count("rows_per_unit", rows_per_unit)
    if clip_norm is not None:
        errors.require_positive("l2_norm_clip", clip_norm)
    if chunk_size is not None:
        errors.require_count("chunk_size", chunk_size)
    if expected_batch_size is not None:
        errors.require_positive("batch_size", expected_batch_size)
    unit = UnitLoss(model, loss, rows_per_unit, target_width)

    fallbacks = ["layerwise", "vectorized", _LOOP]
    candidates = fallbacks[:2] if name == "auto" else [name]
    faults: dict[str, str] = {}
    while candidates:
        candidate = candidates.pop(0)
        try:
            with tf_internals.quiet_vectorizer():
                engine = _build(candidate, unit, clip_norm, chunk_size, expected_batch_size)
                fault = self_test.fault_of(engine, unit, clip_norm)
        except errors.InputError as error:
            raise errors.InputError(f"The model {model.name!r} is not safe. {error}") from None
        except Exception as error:  # A user's layer may raise anything.
            failure = error
            continue
        if fault is None:
            for failed, why in faults.items():
                _LOG.warning(
                    "The %s engine failed its test on this device: %s. The %s engine is used.",
                    *(failed, why, candidate),
                )
            return engine
        faults[candidate] = fault
        candidates = fallbacks[fallbacks.index(candidate) + 1 if candidate in fallbacks else 0 :]
    if faults:
        raise errors.InputError(
            f"No engine passes its test on the model {model.name!r}: {[*faults.values()][-1]}. "
            "Train on the CPU with --precision=float32, and report this bug."
        )
    cure = (
        "Check that the model runs with training=True inside a tf.function."
        if name in ("auto", "vectorized")
        else "Use --engine=auto."
    )
    raise errors.InputError(
        f"The {candidate} engine cannot train the model {model.name!r}: {cause_of(failure)} {cure}"
    ) from failure


def _build(
    name: str,
    unit: UnitLoss,
    clip_norm: float | None,
    chunk_size: int | None,
    expected_batch_size: float | None,
) -> Engine:
    if name == "tfp":
        return tfp.build(unit, clip_norm, chunk_size)
    backward = vectorized.BackwardPass(unit, layer_rules.recording if name == "layerwise" else None)
    chunking = sizing.chunking(backward, chunk_size, expected_batch_size)
    return vectorized.build(name, backward, clip_norm, chunking, as_loop=name == _LOOP)
