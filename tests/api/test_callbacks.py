"""Callbacks and validation data see only what is released, and leave a true report."""

import tempfile

import keras
import numpy as np
import pytest
from keras import callbacks
from scipy import special

import tfdpsc
from tests.support import blobs, dense, executions, flat_weights, read, spends
from tests.support import tfdpsc as command
from tfdpsc.api.callbacks import Measurer
from tfdpsc.components.progress import Progress
from tfdpsc.privacy import sampling
from tfdpsc.training.checkpoints import CheckpointManager

pytestmark = pytest.mark.unchecked

TRAIN, VALIDATION = blobs(1000), blobs(300, seed=1)
WATCHED = {"validation_data": VALIDATION, "public": "validation"}


def fit(folder, **options):
    plan = {"steps": 40, "batch_size": 100, "num_checkpoints": 8, "classes": [0, 1, 2]}
    return tfdpsc.fit(dense(6, 3), *TRAIN, output_dir=folder, **{**plan, "verbose": 0, **options})


def saved_weights(folder):
    manager = CheckpointManager(folder / "pipeline/Trainer/model/1/checkpoints")
    return {
        s: np.concatenate([w.ravel() for w in manager.load(s).weights]) for s in manager.steps()
    }


class Spy(callbacks.Callback):
    """Notes all that each hook can see, and then spoils its model's weights if told to."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.seen = folder, []

    def note(self, hook, logs):
        (entry,) = read(self.folder / "ledger.json")["entries"]
        self.seen.append((hook, dict(logs), flat_weights(self.model), entry["steps_released"]))

    def on_train_batch_end(self, batch, logs=None):
        self.note("batch", logs)

    def on_epoch_end(self, epoch, logs=None):
        self.note("epoch", logs)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    spy = Spy(folder)
    keep = callbacks.ModelCheckpoint(folder / "{epoch}.keras")
    return fit(folder, callbacks=[spy, keep], **WATCHED), spy, folder


def test_callbacks_see_only_released_weights_and_public_figures(watched):
    _, spy, folder = watched
    released = {0: np.zeros(21), **saved_weights(folder)}
    assert [hook for hook, *_ in spy.seen] == (["batch"] * 10 + ["epoch"]) * 4
    for hook, logs, weights, counted in spy.seen:
        assert list(logs) == (["val_accuracy", "val_loss"] if hook == "epoch" else [])
        (step,) = [step for step, saved in released.items() if np.array_equal(saved, weights)]
        assert step <= counted
    assert spy.params == {"epochs": 4, "steps": 10, "verbose": 0}
    assert spy.model.optimizer is None and not spy.model.losses


def test_nobody_can_time_a_single_step(tmp_path, monkeypatch):
    """A step's time follows the size of its batch, which is secret."""
    drawn, hooked, shown, draw = [], [], [], sampling.draw_batch
    monkeypatch.setattr(sampling, "draw_batch", lambda *a: drawn.append(a) or draw(*a))
    monkeypatch.setattr(Progress, "trained", lambda *_: shown.append(len(drawn)))
    hooks = callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: hooked.append((len(drawn), batch))
    )
    fit(tmp_path, callbacks=[hooks])
    assert hooked == [(end, batch) for end in (10, 20, 30, 40) for batch in range(10)]
    assert shown == list(range(5, 41, 5))


def test_history_measures_the_validation_data(watched):
    classifier, _, folder = watched
    history, (x, y) = tfdpsc.load(folder).history, VALIDATION
    assert history == classifier.history == read(folder / "summary.json")["history"]
    assert history["step"] == [10, 20, 30, 40] and history["epoch"] == pytest.approx([1, 2, 3, 4])
    logits = keras.saving.load_model(folder / "2.keras")(x).numpy()
    loss = -special.log_softmax(logits, axis=1)[np.arange(len(y)), y].mean()
    assert history["val_loss"][1] == pytest.approx(loss, rel=1e-4)
    assert history["val_accuracy"][-1] == pytest.approx(classifier.evaluate(x, y)["accuracy"])
    assert any("validation data" in fact for fact in read(folder / "privacy.json")["public"])


def test_a_finished_run_does_not_train_again_for_other_callbacks(watched, caplog):
    classifier, _, folder = watched
    again = fit(folder, callbacks=[Spy(folder)])
    assert executions(folder, "Trainer") == 1 and spends(folder) == ["training"]
    assert again.history == classifier.history and "finished already" in caplog.text


def test_validation_data_cannot_be_protected_later(watched):
    with pytest.raises(tfdpsc.InputError, match="repeats the validation data"):
        watched[0].calibrate(*VALIDATION)


def test_a_callback_cannot_change_the_training(tmp_path, caplog):
    spoil = callbacks.LambdaCallback(
        on_epoch_end=lambda *_: spoil.model.set_weights([np.full((6, 3), 99.0), np.zeros(3)])
    )
    classifier = fit(tmp_path, callbacks=[spoil])
    assert np.abs(flat_weights(classifier.model)).max() < 10 and classifier.history == {}
    assert "not kept" in caplog.text


def stop_at_once(**options):
    """The first epoch stays the best, so this stops after the third."""
    return callbacks.EarlyStopping("val_accuracy", min_delta=99, patience=2, **options)


@pytest.mark.parametrize(
    ("restore", "kept"), [pytest.param(False, 30, marks=pytest.mark.slow), (True, 10)]
)
def test_stopping_early_is_charged_in_full_and_final(restore, kept, watched, tmp_path, capsys):
    spy, stop = Spy(tmp_path), stop_at_once(restore_best_weights=restore)
    classifier = fit(tmp_path, callbacks=[spy, stop], verbose=1, **WATCHED)
    assert "step 30/40 (stopped early, and charged in full)" in capsys.readouterr().err
    assert classifier.privacy == watched[0].privacy and classifier.privacy.steps == 40
    assert read(tmp_path / "privacy.json")["training"]["updates"] == [kept]
    assert classifier.history["step"] == [10, 20, 30]
    assert list(saved_weights(tmp_path)) == list(range(5, kept + 1, 5))
    shown = [weights for hook, _, weights, _ in spy.seen if hook == "epoch"]
    np.testing.assert_array_equal(flat_weights(classifier.model), shown[kept // 10 - 1])

    np.testing.assert_array_equal(flat_weights(fit(tmp_path).model), shown[kept // 10 - 1])
    assert executions(tmp_path, "Trainer") == 1 and spends(tmp_path) == ["training"]


@pytest.mark.slow
def test_a_stopped_run_ships_with_sctd_and_verifies(tmp_path, with_safety_nets):
    spy, stop = Spy(tmp_path), stop_at_once(restore_best_weights=True, start_from_epoch=1)
    classifier = fit(tmp_path, callbacks=[spy, stop], **WATCHED)
    assert len(spy.seen) == 44  # None from the rehearsal.
    version = classifier.calibrate(*blobs(1000, seed=2), method="sctd").export(tmp_path / "serving")
    assert command("verify", model_dir=version) == 0
    assert classifier.evaluate(*blobs(1000, seed=3))["selective_accuracy"] > 0.8
    assert "How the training went" in (tmp_path / "report.html").read_text()
    assert "data:image/svg" in classifier._repr_html_()


@pytest.mark.slow
def test_history_survives_an_interruption(tmp_path):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, callbacks=[callbacks.LambdaCallback(on_epoch_end=interrupt)], **WATCHED)
    assert fit(tmp_path, **WATCHED).history["step"] == [10, 20, 30, 40]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"validation_data": VALIDATION}, 'public="validation"'),
        ({"public": "validation"}, "needs validation_data"),
        ({**WATCHED, "validation_data": (TRAIN[0][:50], TRAIN[1][:50])}, "repeats protected"),
        ({**WATCHED, "validation_data": (VALIDATION[0][:, :2], VALIDATION[1])}, "cannot be read"),
        ({**WATCHED, "validation_data": (*VALIDATION, None)}, "a pair"),
        ({**WATCHED, "validation_data": VALIDATION[0]}, "no labels"),
        ({"validation_split": 0.1}, "A part of x is private"),
        ({"callbacks": [callbacks.EarlyStopping()]}, "Give it validation_data"),
        ({**WATCHED, "callbacks": [callbacks.EarlyStopping("loss")]}, "are private"),
        ({**WATCHED, "callbacks": [callbacks.EarlyStopping("val_auc")]}, "get only"),
        ({**WATCHED, "callbacks": [callbacks.ReduceLROnPlateau()]}, "Keras schedule"),
        ({"callbacks": [print]}, "takes Keras callbacks"),
    ],
)
def test_refusals_come_before_the_spend(options, said, tmp_path):
    with pytest.raises(tfdpsc.InputError, match=said):
        fit(tmp_path, **options)
    assert spends(tmp_path) == []


class FailsAt(callbacks.Callback):
    """Asks for a figure that callbacks do not get."""

    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def on_epoch_end(self, epoch, logs=None):
        if epoch == self.epoch:
            logs["loss"]


def test_a_run_that_a_callback_broke_resumes_to_its_best_epoch(tmp_path, monkeypatch, caplog):
    losses = iter([0.9, 0.1, 0.5, 0.6])
    monkeypatch.setattr(Measurer, "metrics", lambda *_: {"val_loss": next(losses)})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def options(epoch):
        best = callbacks.EarlyStopping(patience=9, restore_best_weights=True)
        return {"callbacks": [best, FailsAt(epoch)], **WATCHED}

    with pytest.raises(KeyError):
        fit(None, **options(2))
    (folder,) = tmp_path.glob("tfdpsc-*")
    assert str(folder) in caplog.text
    fit(folder, **options(None))
    assert spends(folder) == ["training"]
    assert read(folder / "privacy.json")["training"]["updates"] == [20]
