"""A user's optimizer steps as it does in Keras, on noised gradients, and can be resumed."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import tfdpsc
from tests.support import blobs, dense, executions, flat_weights, read, spends, trajectory, units_of
from tfdpsc.privacy.events import Plan
from tfdpsc.training.user_objects import as_options

pytestmark = pytest.mark.unchecked


class Warmup(optimizers.schedules.LearningRateSchedule):
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, step):
        return self.rate * tf.cast(step, tf.float32)

    def get_config(self):
        return {"rate": self.rate}


def adamw(rate=0.1, decay=0.5):
    made = optimizers.AdamW(optimizers.schedules.CosineDecay(rate, 6), weight_decay=decay)
    made.exclude_from_weight_decay(var_names=["bias"])
    return made


@pytest.mark.parametrize(
    "make",
    [
        adamw,
        lambda: optimizers.RMSprop(0.05),
        lambda: optimizers.SGD(Warmup(0.1), 0.5, loss_scale_factor=128),
    ],
)
def test_the_steps_are_those_of_keras(make):
    (x, y), model = blobs(40), dense(6, 3, kernel_initializer="ones", bias_initializer="ones")
    recipe = {"learning_rate": None, **as_options(make())}
    moved = trajectory(model, units_of(x, y), Plan(1.0, 4, 1e3, 0.0, 40.0), **recipe).sum(axis=0)
    start = flat_weights(model)
    model.compile(make(), keras.losses.SparseCategoricalCrossentropy(True), run_eagerly=True)
    model.fit(x, y, batch_size=40, epochs=4, verbose=0)
    np.testing.assert_allclose(moved, flat_weights(model) - start, atol=1e-4)


def test_it_gets_the_noise():
    units, plan = units_of(np.zeros((50, 2000)), np.zeros(50)), Plan(0.5, 2, 0.3, 2.0, 7.0)
    recipe = as_options(optimizers.SGD(1.0))
    steps = trajectory(dense(2000, 2, use_bias=False), units, plan, **recipe)
    assert steps.std(axis=1) == pytest.approx([2.0 * 0.3 / 7.0] * 2, rel=0.06)


def test_an_optimizer_is_known_by_its_content():
    assert as_options(adamw()) == as_options(adamw())
    others = [adamw(), adamw(rate=0.2), adamw(decay=0.1), "adamw", "lion", optimizers.AdamW(0.1)]
    others += [optimizers.SGD(Warmup(rate)) for rate in (1, 2)]
    assert len({str(as_options(other)) for other in others}) == len(others)


@pytest.mark.slow
def test_a_resume_carries_on_with_the_moments_and_the_schedule(tmp_path):
    class Interrupt(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 2:
                raise KeyboardInterrupt

    x, y = blobs(60)
    options = {"epsilon": np.inf, "steps": 6, "batch_size": 60, "verbose": 0}
    whole = tfdpsc.fit(dense(6, 3), x, y, optimizer=adamw(), **options)
    options["output_dir"] = tmp_path
    with pytest.raises(KeyboardInterrupt):
        tfdpsc.fit(dense(6, 3), x, y, optimizer=adamw(), callbacks=[Interrupt()], **options)
    resumed = tfdpsc.fit(dense(6, 3), x, y, optimizer=adamw(), **options)
    assert executions(tmp_path, "Trainer") == 1
    np.testing.assert_allclose(flat_weights(resumed.model), flat_weights(whole.model), atol=1e-5)
    assert read(tmp_path / "summary.json")["training"]["optimizer"].startswith("AdamW#")


def test_a_rate_that_is_far_too_low_is_named_before_the_spend(tmp_path, caplog):
    class Halt(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            raise KeyboardInterrupt

    options = {"steps": 20, "classes": [0, 1, 2], "callbacks": [Halt()], "output_dir": tmp_path}
    for rate, is_low in ((0.02, False), (0.001, True)):
        with pytest.raises(KeyboardInterrupt):
            tfdpsc.fit(dense(6, 3), *blobs(), optimizer=optimizers.Adam(rate), **options)
        assert ('optimizer="adam" would take about' in caplog.text) == is_low
    assert spends(tmp_path) == []


def excluding_a_variable():
    made = optimizers.AdamW()
    made.exclude_from_weight_decay(dense(2, 2).weights)
    return made


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"optimizer": "adamm"}, "must be a Keras optimizer"),
        ({"optimizer": optimizers.Adam}, "must be a Keras optimizer"),
        ({"optimizer": optimizers.Adam(use_ema=True)}, "use_ema"),
        ({"optimizer": excluding_a_variable()}, "by name"),
        ({"optimizer": optimizers.Adam(), "learning_rate": 0.1}, "Leave `learning_rate` out"),
        ({"optimizer": adamw(), "schedule": "cosine"}, "Leave `schedule` out"),
        ({"learning_rate": Warmup(1)}, "Give a schedule to an optimizer"),
    ],
)
def test_what_would_be_dropped_is_refused(options, said):
    with pytest.raises(tfdpsc.InputError, match=said):
        tfdpsc.fit(dense(6, 3), *blobs(), **options)


@pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="It is new in Keras")
def test_several_optimizers_in_one_are_refused():
    several = optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD()))
    with pytest.raises(tfdpsc.InputError, match="Give one optimizer for all"):
        tfdpsc.fit(dense(6, 3), *blobs(), optimizer=several)
