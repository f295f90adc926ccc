"""Each column's share of the log-odds, and the reasons that are written from them."""

import csv
import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tfdpsc
from tests import support
from tests.serving import exports
from tfdpsc.data.reading import read
from tfdpsc.data.schema import Column, Schema
from tfdpsc.data.source import InMemory
from tfdpsc.data.spelling import Spelling
from tfdpsc.evaluation.effects import Effects
from tfdpsc.selection.rules import SingleThreshold
from tfdpsc.serving import reasons
from tfdpsc.serving.predictions import Predictions

AGE = Column("age", "age", "number", knots=(20.0, 40.0, 80.0), means=(0.75, 0.25, 0.0))
WARD = Column("ward", "ward", "category", categories=("north", "south"), means=(0.25, 0.75, 0.0))
NOTE = Column("note", "note", "text")
TABLE = Schema("table", ("no", "yes"), columns=(AGE, WARD), spelling=Spelling())


def model(join, weights=(0, 1)):
    """The background's mean age is 45."""
    return lambda x: np.outer(
        join(np.clip(np.nan_to_num(x["age"]), 20, 80) / 20 - 3, x["ward"] == "north"), weights
    )


def explained(x, logits_of, schema=TABLE, rule=SingleThreshold(0.4)):  # noqa: B008 (frozen)
    data = read(InMemory(x), schema)
    logits = logits_of(schema.model_inputs(data.records))
    doubts = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
    answers = Predictions(**rule.apply(logits, 1 - doubts), label=np.zeros(0))
    return pd.DataFrame(reasons.explain(data, answers, rule, logits_of)), answers


def test_a_linear_model_has_exact_shares_from_the_noisy_means():
    x = {"age": ["80", "25", "old", "62"], "ward": ["North", "south", "south", "south"]}
    frame, _ = explained(x, lambda x: model(np.add)(x | {"ward": np.char.lower([*x["ward"]])}))
    np.testing.assert_allclose(frame.age, [1.75, -1, np.nan, 0.85], atol=1e-4)
    np.testing.assert_allclose(frame.ward, [0.75, -0.25, np.nan, -0.25], atol=1e-4)
    np.testing.assert_allclose(frame.baseline.dropna(), -0.5, atol=1e-4)
    assert frame.reasons[1].startswith("age 25 (+1.0); ward south (+0.")
    assert frame.reasons[0].startswith("age 80 (+1.") and "; ward North (+0." in frame.reasons[0]
    assert frame.reasons[2] == "age 'old' cannot be read"
    assert frame.reasons[3].startswith("between yes (52%) and no (48%); for yes: age 62 (+0.")


@pytest.mark.parametrize("join", [np.add, np.multiply])
@pytest.mark.parametrize("classes", [2, 3])
def test_shares_add_up_to_the_served_log_odds(join, classes):
    schema = dataclasses.replace(TABLE, classes=("a", "b", "c")[:classes])
    rule = SingleThreshold(1.0, [0.5, -0.4] if classes == 2 else None)
    x = {"age": np.linspace(15, 90, 26), "ward": ["north", "south"] * 13}
    frame, answers = explained(x, model(join, (0, 1, -2)[:classes]), schema, rule)
    first, second = (schema.label_indices(frame[side]) for side in ("for", "against"))
    logs = np.log(answers.probabilities)[range(26), [first, second]]
    np.testing.assert_allclose(frame.sum(axis=1, numeric_only=True), logs[0] - logs[1], atol=0.01)
    assert frame.reasons.str.startswith("rather than").all() == (classes == 3)


def test_sampled_shares_are_near_the_shapley_values_and_have_no_curves():
    effects = Effects(TABLE, model(np.multiply))
    row = {"age": np.array([80.0]), "ward": np.array(["north"], object)}
    # With a = 1 and w = 1 against means of −0.75 and 0.25, each gets its change × the other's mean.
    assert np.diff(effects.of_rows(row)).ravel() == pytest.approx([1.09, 0.09], abs=0.15)
    assert effects.curves() == []
    curves = [np.diff(c["effects"]).ravel() for c in Effects(TABLE, model(np.add)).curves()]
    np.testing.assert_allclose(curves[0][:3], [-1.25, -0.25, 1.75])


def test_a_text_has_words_for_reasons():
    def logits_of(x):
        leads = [3 * ("refund" in text.lower()) - ("शुक्रिया" in text) for text in x["note"]]
        return np.outer(leads, [0.0, 1.0])

    schema = dataclasses.replace(TABLE, columns=(NOTE,)).completed()
    frame, _ = explained({"note": ["A Refund, शुक्रिया। refund!", "शुक्रिया", ""]}, logits_of, schema)
    assert frame.reasons.tolist() == [
        *('"refund" (+3.0); "शुक्रिया" (-1.0)', '"शुक्रिया" (+1.0)', "the input is empty")
    ]


def test_pictures_have_no_reasons_but_for_a_rejection():
    pictures = exports.IMAGES.synthetic_inputs(3) / np.float32([1, 1, 255])[:, None, None, None]
    frame, _ = explained(
        pictures, lambda x: np.array([[9, 0, 0], [0, 0, -9.0]] * 2)[:3], exports.IMAGES
    )
    assert frame.reasons.tolist() == [
        *(reasons.NONE, "between a (50%) and b (50%)"),
        "the input is not on the scale from 0 to 255",
    ]


@pytest.mark.slow
def test_a_run_explains_its_answers_marks_noise_and_ships_a_card(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random, rows = np.random.default_rng(0), 6000
    table = pd.DataFrame({"age": random.integers(20, 90, rows), "drug": "no"})
    table["coin"] = random.choice(["heads", "tails", "edge"], rows)
    table["y"] = np.where(random.logistic(table.age / 10 - 5.5) > 0, "yes", "no")
    table.to_csv("visits.csv", index=False)
    flags = {"output_dir": "out", "data": "visits.csv"}
    assert support.tfdpsc("run", **flags, label="y", group_column="none") == 0

    classifier, some = tfdpsc.load("out"), table[:200]
    answers, frame = classifier.predict(some), classifier.explain(some)
    log_odds = np.diff(np.log(answers.probabilities)).ravel()
    np.testing.assert_allclose(frame.sum(axis=1, numeric_only=True), log_odds, atol=0.01)
    for unseen in ("", "yes"):
        np.testing.assert_array_equal(
            classifier.predict(some.assign(drug=unseen)).probabilities, answers.probabilities
        )
    assert support.tfdpsc("predict", **flags, predictions="answers.csv", explain=True) == 0
    with Path("answers.csv").open() as file:
        assert [row["reasons"] for row in csv.DictReader(file)][:200] == frame.reasons.tolist()
    assert frame.reasons[answers.accepted].str.match(r"age \d\d \(\+").all()

    sections = Path("out/report.html").read_text().split("<section")[1:]
    assert ["from noise" in section for section in sections] == [False, True, True]
    assert support.tfdpsc("verify", model_dir="out/serving/1") == 0
    card = Path("out/serving/1/assets.extra/card.html")
    assert "Answers that are wrong" in card.read_text()
    card.write_text(card.read_text().replace("What it promises", "What it swears"))
    assert support.tfdpsc("verify", model_dir="out/serving/1") == 3
