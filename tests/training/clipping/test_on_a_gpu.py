"""What the engine does for a GPU, as far as a CPU can stand in for one."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import blobs, dense, trajectory, units_of
from tests.training.clipping.reference import chunk_size, engine_for
from tfdpsc.models import tf_internals
from tfdpsc.privacy.events import Plan
from tfdpsc.training.clipping import chunks

pytestmark = pytest.mark.unchecked


def test_tensorflow_tells_a_devices_memory():
    assert tf_internals._smallest_limit("CPU") == 256 << 20  # What it always says of a CPU.


def test_chunks_follow_the_devices_memory(monkeypatch):
    def size(gigabytes):
        monkeypatch.setattr(tf_internals, "gpu_memory", lambda: gigabytes << 30)
        return chunk_size(1 << 23, 10, 10**5)

    assert [size(gigabytes) for gigabytes in (4, 16, 64, 256)] == [8, 32, 128, 128]


def test_a_chunk_that_does_not_fit_is_halved_and_stays_compiled(monkeypatch):
    engine = chunks.Engine.__post_init__

    def cramped(self):
        if self.chunking.size > 5:
            raise tf.errors.ResourceExhaustedError(None, None, "Out of memory")
        engine(self)

    monkeypatch.setattr(chunks.Engine, "__post_init__", cramped)
    made = engine_for("auto", dense(6, 3), 1.0, chunk_size=16)
    assert (made.name, made.chunking.size, made.uses_xla) == ("layerwise", 4, True)


def test_the_loop_reads_nothing_back_that_it_does_not_need(monkeypatch):
    stock = chunks.ClippedSum
    monkeypatch.setattr(chunks, "ClippedSum", lambda sums, _: stock(sums, pytest.fail))
    steps = trajectory(dense(6, 3), units_of(*blobs(40)), Plan(0.5, 2, 1.0, 1.0, 20.0))
    assert np.all(steps)
