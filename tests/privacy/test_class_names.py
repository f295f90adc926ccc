"""A text head starts from the class names, as far as a step of the plan bears them out."""

import dataclasses
import functools

import numpy as np
import pytest

import tfdpsc
from tests.privacy.test_verification import forge, section
from tests.support import made_up, read, spends
from tests.support import tfdpsc as command
from tfdpsc.data import noisy_schema
from tfdpsc.data.reading import read as read_data
from tfdpsc.data.schema import Column
from tfdpsc.data.source import InMemory
from tfdpsc.models import build
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy import report, sampling
from tfdpsc.privacy.budget import candidate_plans, split_budget
from tfdpsc.privacy.charge import StepNoise
from tfdpsc.privacy.events import NAMES_ACCURACY, Part, Plan
from tfdpsc.privacy.settings import PrivacySettings, SearchSpace
from tfdpsc.training.batches import TrainingData
from tfdpsc.training.checkpoints import CheckpointManager
from tfdpsc.training.devices import ReplicaGroup
from tfdpsc.training.loop import Steps
from tfdpsc.training.settings import TrainingSettings
from tfdpsc.training.task import Start, Task

pytestmark = pytest.mark.unchecked

THINGS = ["card", "loan", "cheque", "password", "transfer", "refund"]
EVENTS = ["lost", "late", "blocked", "wrong"]
NAMES = [f"{event}_{thing}" for event in EVENTS for thing in THINGS]
FILLERS = ["please", "help", "today", "again", "hello", "thanks", "urgent", "sorry"]
WHOLE = Plan(1.0, 25, 0.3, 2.0, 48)


def messages(rows, seed=0):
    """Returns texts that hold the words of their class's name, and their classes' indices."""
    generator, labels = np.random.default_rng(seed), np.arange(rows) % len(NAMES)
    texts = [" ".join([*generator.choice(FILLERS, 3), *NAMES[y].split("_")]) for y in labels]
    return texts, labels


@functools.cache
def hashed_network():
    schema = read_data(InMemory(["a text"] * 24, NAMES)).declared.completed(classes=tuple(NAMES))
    return build.build_network(ModelChoice(), schema), schema


def check(tmp_path, texts, labels, names=NAMES, people=None, plan=WHOLE):
    """Runs what comes before the loop. Returns the names' noisy accuracy and the new weights."""
    network, schema = hashed_network()
    schema = dataclasses.replace(schema, classes=tuple(names))
    records = read_data(InMemory(list(texts), np.take(names, labels))).records
    records = dataclasses.replace(records, groups=people and np.array(people, object))
    units = TrainingData(records, schema, tmp_path).units(network, TrainingSettings(), Part(""))
    weights = Task(TrainingSettings(), "text", None).start(plan, network, schema).names
    weights.kernel.assign(0 * weights.weights)
    source = Steps(units, made_up(plan), 0, "00", ReplicaGroup())
    accuracy = source.means({}, False, Start(names=weights))[NAMES_ACCURACY].item()
    assert source.last == 1
    return accuracy, weights.kernel.numpy()


@pytest.mark.parametrize(
    ("added", "moves"),
    [(["lost card"], 1), (["lost card"] * 9, 1), (["lost card", "late loan"], 0.5), ([""], 0)],
)
def test_a_person_adds_at_most_the_clip_norm_before_the_noise(tmp_path, monkeypatch, added, moves):
    sums, (texts, labels) = [], messages(48)
    monkeypatch.setattr(StepNoise, "noisy_sum", lambda _, total: sums.append(total) or total)
    people = [f"person {n // 2}" for n in range(48)]
    check(tmp_path, texts, labels, people=people)
    more = [*texts, *added], [*labels, *[0] * len(added)]
    check(tmp_path, *more, people=people + ["new"] * len(added))
    assert sums[0] == pytest.approx([24 * WHOLE.l2_norm_clip])
    assert sums[1] - sums[0] == pytest.approx([moves * WHOLE.l2_norm_clip])


def test_the_weights_follow_the_noisy_count_alone(tmp_path, monkeypatch):
    texts, labels = messages(48)
    starts = []
    for share, truth in [(0.3, labels), (0.3, labels[::-1]), (0.05, labels)]:
        released = np.array([share * WHOLE.expected_batch_size * WHOLE.l2_norm_clip])
        monkeypatch.setattr(StepNoise, "noisy_sum", lambda *_, total=released: total)
        starts.append(check(tmp_path, texts, truth)[1])
    np.testing.assert_array_equal(starts[0], starts[1])
    assert starts[0].any() and not starts[2].any()


@pytest.mark.parametrize(
    ("names", "trust"),
    [
        (NAMES, 1),
        ([name.title().replace("_", "") for name in NAMES], 1),
        (NAMES[7:] + NAMES[:7], 0),
        ([str(n) for n in range(24)], 0),
    ],
)
def test_only_names_that_fit_the_texts_are_trusted(tmp_path, names, trust):
    plan = dataclasses.replace(WHOLE, expected_batch_size=480)
    accuracy, kernel = check(tmp_path, *messages(480), names, plan=plan)
    assert accuracy == pytest.approx(trust, abs=0.08)
    assert np.linalg.norm(kernel, axis=0) == pytest.approx(2.0 * trust, abs=0.1)


def test_other_columns_and_extra_outputs_get_nothing_from_the_names():
    schema = hashed_network()[1]
    age = Column("age", "age", "number", knots=(0.0, 50.0, 99.0))
    schema = dataclasses.replace(schema, columns=(age, *schema.columns))
    network = build.build_network(ModelChoice(), schema).with_extra_outputs(len(NAMES))
    names = Task(TrainingSettings(), "text", None).start(WHOLE, network, schema).names
    np.testing.assert_allclose(names.weights[:3], 0, atol=1e-4)
    before = network.head(np.ones((1, len(names.weights))))
    names.start_head(1.0, 0.0)
    has_moved = (network.head(np.ones((1, len(names.weights)))) != before).numpy()[0]
    assert has_moved[: len(NAMES)].any() and not has_moved[len(NAMES) :].any()


def test_a_search_can_take_the_whole_split_as_its_batch():
    settings, data = PrivacySettings(steps=2), {"train_fraction": 0.8, "family": "text"}
    assert split_budget(settings, 1001, **data).plan.expected_batch_size == 800
    plans = candidate_plans(settings, SearchSpace(l2_norm_clips=(1,)), num_units=1001, **data)
    assert [plan.expected_batch_size for plan in plans] == [400, 800]


@pytest.mark.parametrize("is_declared", [True, False])
def test_discovery_on_text_finds_a_class_of_one_in_250(is_declared):
    declared = read_data(InMemory(["a text"] * 24, NAMES)).declared
    if not is_declared:
        declared = dataclasses.replace(declared, columns=(Column("text", "text"),))
    noise = noisy_schema.wanted_noise_multiplier(declared, 8000)
    budget = split_budget(PrivacySettings(steps=2), 8000, discovery_noise=noise)
    assert noisy_schema.records_to_find_a_class(declared, budget.discovery) < 8000 / 250 * 0.75
    assert (budget.calibration.noise_multiplier / budget.discovery.noise_multiplier) ** 2 < 0.17


@pytest.mark.slow
def test_few_rows_learn_from_the_names_in_one_charged_step(tmp_path, monkeypatch):
    texts, labels = messages(800)
    drawn, draw, save = [], sampling.draw_batch, CheckpointManager.save

    def note(plan, units, step, *more):
        drawn.append(step)
        return draw(plan, units, step, *more)

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(sampling, "draw_batch", note)
    options = {"epsilon": 1, "classes": NAMES, "groups": np.arange(800) // 2, "steps": 20}
    options |= {"output_dir": tmp_path / "out", "num_checkpoints": 4, "calibration_fraction": 0.2}
    fit = functools.partial(tfdpsc.fit, "linear", texts, np.take(NAMES, labels), **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointManager, "save", save_and_stop)
        fit()
    classifier = fit()
    classifier.calibrate(target_coverage=0.9)
    assert drawn == list(range(1, 21))
    texts, labels = messages(240, seed=1)
    assert np.mean(classifier.predict(texts).probabilities.argmax(axis=1) == labels) > 0.9

    assert command("export", output_dir=tmp_path / "out", push_anyway=True) == 0
    assert spends(tmp_path / "out").count("training") == 1
    version = tmp_path / "out/serving/1"
    stored = read(version / report.REPORT_PATH)
    assert stored["training"]["means"] == {NAMES_ACCURACY: 1}
    assert stored["training"]["updates"] == [20] and stored["unit"] == "person"
    assert "1 of those steps released the accuracy of class names" in (
        version / report.TEXT_PATH
    ).read_text(encoding="utf-8")
    assert command("verify", model_dir=version) == 0
    forge(version, section("training", updates=[21]))  # As if the check had been a step more.
    assert command("verify", model_dir=version) == 3
