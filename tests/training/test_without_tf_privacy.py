"""Training is the same where tensorflow-privacy cannot be installed."""

import numpy as np
import pytest
import tensorflow as tf

from tests import support
from tests.support import blobs, dense, made_up, trajectory, units_of
from tfdpsc.privacy import tf_privacy
from tfdpsc.privacy.charge import StepNoise
from tfdpsc.privacy.events import Plan
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.training.optimizer import AdaptiveClip, PrivateOptimizer
from tfdpsc.training.settings import TrainingSettings

pytestmark = pytest.mark.unchecked

needs_it = pytest.mark.skipif(not tf_privacy.is_installed(), reason="compares with the library")
ADAPTIVE = Plan(0.3, 4, 0.5, 1.0, 30.0, clip_quantile=0.3, clip_share=0.1)


def uninstall(patch):
    patch.setattr(tf_privacy, "is_installed", lambda: False)
    patch.setattr(tf_privacy, "load", lambda name: pytest.fail(f"{name} was imported"))


@needs_it
@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_both_give_the_same_update(name, monkeypatch):
    def steps():
        recipe = {"optimizer": name, "momentum": 0.9, "randomness": Randomness("0")}
        return trajectory(dense(6, 3), units_of(*blobs(100)), ADAPTIVE, **recipe)

    with_it = steps()
    uninstall(monkeypatch)
    assert np.array_equal(steps(), with_it)
    assert with_it.all()


@needs_it
@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_state_saved_by_one_resumes_on_the_other(name):
    def start(installed):
        with pytest.MonkeyPatch.context() as patch:
            if not installed:
                uninstall(patch)
            model, noise = dense(6, 3), StepNoise(made_up(Plan(1.0, 3, 1.0, 0.0, 1.0)))
            return model, PrivateOptimizer(model, TrainingSettings(name, 0.1), noise)

    def after(stacks):
        model, optimizer = start(stacks[0])
        for size, installed in enumerate(stacks, 1):
            weights, state = model.get_weights(), optimizer.get_state()
            model, optimizer = start(installed) if installed != stacks[0] else (model, optimizer)
            model.set_weights(weights)
            optimizer.set_state(state)
            optimizer.step([tf.fill(w.shape, 1 / size) for w in weights], 0.1)
        return support.flat_weights(model)

    expected = after([True, True])
    assert np.array_equal(after([True, False]), expected)
    assert np.array_equal(after([False, True]), expected)


@needs_it
def test_the_clip_norm_moves_as_the_librarys_estimator_does():
    plan = Plan(0.3, 1, 0.5, 0.0, 30.0, clip_quantile=0.3, clip_share=0.1)
    clip, norms = AdaptiveClip(StepNoise(made_up(plan))), np.linspace(0, 0.7, 20, dtype="f4")
    clip.update(norms)
    library = tf_privacy.load("dp_query.quantile_estimator_query")
    query = library.QuantileEstimatorQuery(0.5, 0.3, 0.2, 0.0, 30.0, geometric_update=True)
    state = query.initial_global_state()
    total = sum(query.preprocess_record(query.derive_sample_params(state), n) for n in norms)
    expected = float(query.get_noised_result(total, state)[0])
    assert 0.5 * clip.state["clip_ratio"] == pytest.approx(expected, rel=1e-6)


def test_its_engine_is_refused_before_any_spend(quick, with_safety_nets, monkeypatch, capsys):
    monkeypatch.setattr(tf_privacy, "is_installed", lambda: False)
    assert support.tfdpsc("train", **quick, engine="tfp") == 2
    assert "use --engine=auto" in capsys.readouterr().err
    assert support.spends(quick["output_dir"]) == []
