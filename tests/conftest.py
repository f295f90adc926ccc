import gc
import os
import re

import pytest

import tfdpsc  # noqa: F401 (sets TensorFlow's environment before any test imports it)
from tests import seeding
from tfdpsc.privacy import tf_privacy

# Idle BLAS threads spin, on cores that the other test processes need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_configure(config):
    seeding.install()
    os.fsync = lambda descriptor: None  # No test loses power, and waiting for the disk is slow.
    if getattr(config.option, "numprocesses", None) and not hasattr(config, "workerinput"):
        return  # This process only hands out the tests.
    import tensorflow as tf

    # Two logical devices stand in for two GPUs. TensorFlow takes this only before its first use.
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def pytest_runtest_setup(item):
    if re.search(r"tensorflow_privacy|\btfp\b", item.name) and not tf_privacy.is_installed():
        pytest.skip("tensorflow-privacy cannot be installed on this Python")


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    # A shared fixture must not depend on which test asks for it first.
    seeding.restart(f"{request.node.name} {fixturedef.argname} {request.param_index}")
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    seeding.restart(f"{item.path.name} {item.name}")


def pytest_collection_finish():
    # Tracing makes many small objects. Scanning TensorFlow's for them over and over is slow.
    gc.freeze()
    gc.set_threshold(100_000, 10, 10)


@pytest.fixture(scope="module", autouse=True)
def safety_nets(request):
    """Honours a module's `unchecked` mark, and gives what puts the checks back.

    The rehearsal doubles a small run's time, and would be counted by a spy. The self-test's
    fallback would hide a broken engine from its tests.
    """
    if not request.node.get_closest_marker("unchecked"):
        yield []
        return
    from tfdpsc.components import checks
    from tfdpsc.training.clipping import engines

    nets = [
        (checks, "is_about_to_spend", checks.is_about_to_spend),
        (engines, "fault_of", engines.fault_of),
    ]
    with pytest.MonkeyPatch.context() as patch:
        for module, name, _ in nets:
            patch.setattr(module, name, lambda *arguments: None)
        yield nets


@pytest.fixture
def with_safety_nets(safety_nets, monkeypatch):
    """For one test of an `unchecked` module, runs are as they are for users."""
    for net in safety_nets:
        monkeypatch.setattr(*net)


@pytest.fixture(scope="session")
def blobs_file(tmp_path_factory):
    from tests.support import save_blobs

    return save_blobs(tmp_path_factory.mktemp("data") / "blobs.npz", rows=3000)


@pytest.fixture
def quick(blobs_file, tmp_path):
    """The flags of a run that takes a moment."""
    return {"data": blobs_file, "output_dir": tmp_path / "out", "steps": 20, "num_checkpoints": 5}
