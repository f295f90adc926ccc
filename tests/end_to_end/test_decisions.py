"""Decision rules, from the flags to the served model."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import special

from tests.support import executions, read, spends, tfdpsc, train_and_evaluate
from tfdpsc import InputError, UnmetError, fit, load
from tfdpsc.components.run import Run
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Column, Schema
from tfdpsc.data.spelling import Spelling
from tfdpsc.privacy import verification
from tfdpsc.privacy.histograms import prefix_sum_stddev
from tfdpsc.selection.noisy_counts import STEPS
from tfdpsc.selection.population import Subgroups
from tfdpsc.selection.release import skill_share
from tfdpsc.serving.predictions import PushedVersion

pytestmark = pytest.mark.unchecked

RISKS = "ill:yes:0.3,well:0.1"
FLAGS = {"steps": 30, "num_checkpoints": 2, "epsilon": 3, "calibration_fraction": 0.4}


def patients(rows=6000, seed=0):
    """A rare outcome whose name holds a colon."""
    generator = np.random.default_rng(seed)
    marker = generator.normal(size=rows)
    is_ill = generator.random(rows) < special.expit(2.2 * marker - 3)
    return pd.DataFrame(
        {
            "marker": marker.round(2),
            "sex": generator.choice(["F", "M"], rows),
            "site": generator.choice(["north", "south", "tiny"], rows, p=[0.5, 0.49, 0.01]),
            "outcome": np.where(is_ill, "ill:yes", "well"),
        }
    )


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("patients") / "patients.csv"
    patients().to_csv(path, index=False)
    return {"data": path, "label": "outcome", "drop_columns": "site", **FLAGS}


@pytest.fixture(scope="module")
def default_run(table):
    out = table["data"].parent / "out"
    assert train_and_evaluate(**table, output_dir=out) == 0
    return out


@pytest.fixture
def out(default_run, tmp_path):
    return shutil.copytree(default_run, tmp_path / "out")


def certificates(out):
    found = read(out / "privacy.json")["selection"]["certificates"]
    return [(c["kind"], c["class"], c["subgroup"] and c["subgroup"]["value"]) for c in found]


def served_as_reported(out):
    """Returns the test split's outcomes, after comparing them with the pushed model's."""
    state = Run.load(out)
    found = state.decision.apply(state.test_scores)
    served = PushedVersion(out / "serving").predict(state.examples.split("test").take(found.rows))
    assert np.array_equal(served.prediction, found.prediction)
    assert np.array_equal(served.accepted, served.score <= read(out / "summary.json")["threshold"])
    assert np.allclose(served.probabilities, found.probabilities, atol=1e-5)
    assert np.array_equal(served.candidates, found.candidates)
    return found


@pytest.mark.slow
def test_a_default_run_moves_to_class_risks_for_free(out):
    before = read(out / "ledger.json")["entries"]
    shutil.rmtree(out / "pipeline/ExampleGen/examples/1/Split-calibration")
    assert tfdpsc("export", output_dir=out, target_class_risk=RISKS) == 0
    assert read(out / "ledger.json")["entries"] == before
    found = served_as_reported(out)
    assert np.mean(found.prediction[found.labels == 0] == 0) > 0.4
    assert certificates(out) == [("class_risk", "ill:yes", None), ("class_risk", "well", None)]
    assert tfdpsc("verify", model_dir=out / "serving/1") == 0
    text = " ".join((out / "serving/1/assets.extra/privacy.txt").read_text().split())
    assert text.startswith("PRIVACY REPORT In plain words:")
    assert 'true class is "ill:yes", the model gives a wrong answer at most 30%' in text

    stored = read(out / "privacy.json")
    for change in ({"rule": "threshold"}, {"certificates": []}, {"target_risk": 0.01}):
        forged = {**stored, "selection": stored["selection"] | change}
        assert list(verification.contradictions(forged))


def test_the_whole_release_is_one_mechanism_with_the_charged_noise(default_run):
    release = Run.load(default_run).release
    noise = read(default_run / "privacy.json")["spends"][-1]["event"]["noise_multiplier"]
    release = release.content
    (leads,) = release.layouts["true"]
    unit = prefix_sum_stddev(1024, 1.0)[-1]
    noises = [leads.noise, *(counts.stddev[-1] / unit for counts in release.counts.values())]
    left = 1 - skill_share("calibration", noise, release.nominal_rows)
    assert sum(one**-2 for one in noises) == pytest.approx(left * noise**-2)
    # No label is outside the classes, so that row is noise alone.
    assert np.diff(leads.totals[2]).std() > leads.noise * prefix_sum_stddev(STEPS + 1, 1.0)[0]


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ({"target_class_risk": "sick:0.2"}, 2, "none of the model's classes"),
        ({"target_class_risk": "0.02"}, 3, "0.02 for 'ill:yes' needs about"),
        ({"target_risk": 0.1, "certify_by": "site:north,tiny"}, 3, '"tiny" of site needs about'),
        ({"target_risk": 0.1, "certify_by": "site"}, 2, "List them"),
        ({"target_risk": 0.1, "certify_by": "ward:a"}, 2, "no column 'ward'"),
    ],
)
def test_refused_before_any_spend(table, tmp_path, capsys, flags, status, words):
    assert tfdpsc("run", **table, **flags, output_dir=tmp_path) == status
    assert words in capsys.readouterr().err
    assert spends(tmp_path) == []


@pytest.mark.slow
def test_subgroups_are_one_more_declared_spend(out, caplog, capsys):
    flags = {"output_dir": out, "target_risk": 0.15, "certify_by": "site:north"}
    assert tfdpsc("export", **flags) == 3
    assert tfdpsc("export", **flags, total_epsilon=5) == 0
    assert "This takes the total" in caplog.text + capsys.readouterr().err
    assert certificates(out) == [("risk", None, "north"), ("risk", None, "other")]
    privacy = read(out / "privacy.json")["privacy"]
    assert privacy["epsilon"] <= 3 < privacy["ledger_epsilon"]
    assert tfdpsc("verify", model_dir=out) == 0
    served_as_reported(out)
    assert tfdpsc("evaluate", output_dir=out, target_precision="well:0.85") == 0
    assert tfdpsc("evaluate", output_dir=out, target_coverage=0.5, certify_by="none") == 0
    assert tfdpsc("evaluate", **flags) == 0
    assert spends(out).count("calibration") == executions(out, "Calibrator") == 2


@pytest.mark.slow
def test_many_classes(quick):
    out = quick["output_dir"]
    assert tfdpsc("run", **quick, calibration_fraction=0.4, target_class_risk=0.25) == 0
    found = served_as_reported(out)
    assert found.accepted.mean() > 0.7 and len(certificates(out)) == 3
    assert tfdpsc("evaluate", output_dir=out, target_coverage=0.5) == 0
    assert spends(out).count("calibration") == 1
    assert tfdpsc("export", output_dir=out, target_precision=0.7, total_epsilon=5) == 0
    served_as_reported(out)
    assert spends(out).count("calibration") == 2


@pytest.mark.slow
def test_from_python(tmp_path):
    train = patients(4000).drop(columns="site")
    options = {**FLAGS, "calibration_fraction": 0, "class_weights": {"ill:yes": 8}}
    classifier = fit(None, train, "outcome", output_dir=tmp_path, **options)
    risks = {"ill:yes": 0.3, "well": 0.1}
    classifier.calibrate(patients(seed=1), "outcome", target_class_risk=risks, certify_by="sex")
    assert len(certificates(tmp_path)) == 4
    new = patients(seed=2)
    answers, is_ill = load(tmp_path).predict(new), new["outcome"] == "ill:yes"
    assert np.mean(answers.label[is_ill] == "well") < 0.3 < np.mean(answers.label[is_ill] != "")
    assert np.array_equal(answers.accepted, answers.score <= classifier.threshold)
    # The class weight inflates the model's own probabilities.
    assert read(tmp_path / "privacy.json")["selection"]["recalibration"]
    assert answers.probabilities[:, 0].mean() == pytest.approx(is_ill.mean(), rel=0.15)
    classifier.calibrate(target_precision=0.5, target_risk=0.2)
    assert spends(tmp_path).count("calibration") == 1


@pytest.mark.slow
def test_options_costs_and_candidates_are_free_and_served(out, table, tmp_path, capsys):
    before, row = read(out / "ledger.json")["entries"], read(out / "summary.json")["options"][0]
    flag, value = row["flags"][2:].split("=")
    assert tfdpsc("evaluate", output_dir=out, **{flag: value}) == 0
    assert "Other choices" in capsys.readouterr().out
    assert tfdpsc("evaluate", output_dir=out, target_set_coverage=0.95) == 0  # The row stays.
    assert read(out / "summary.json")["selection"]["estimated_coverage"] == row["coverage"]

    assert tfdpsc("evaluate", output_dir=out, error_costs="ill:yes:5", reject_cost=0.1) == 0
    assert tfdpsc("export", output_dir=out, reject_cost=0.3) == 0
    summary = read(out / "summary.json")
    assert summary["selection"]["costs"] == {"errors": [5, 1], "reject": 0.3}
    costs = summary["test"]["costs"]
    assert costs.pop("rule") < min(costs.values()) and summary["warnings"] == []
    page = (out / "report.html").read_text()
    assert row["flags"] in page and "Refer all" in page
    (check,) = summary["test"]["certificates"]
    assert check["kind"] == "set_coverage" and 0.93 < check["measured"] < 1
    served_as_reported(out)
    assert tfdpsc("verify", model_dir=out / "serving/1") == 0
    assert tfdpsc("assess", output_dir=out, data=table["data"]) == 0
    assert "the candidates hold the true class at least 95%" in capsys.readouterr().out
    answers = tmp_path / "answers.csv"
    assert tfdpsc("predict", output_dir=out, data=table["data"], predictions=answers) == 0
    lists = pd.read_csv(answers)["candidates"]
    assert lists.tolist() == load(out).predict(patients()).to_frame()["candidates"].tolist()
    assert {"well", "well|ill:yes"} <= set(lists)
    assert read(out / "ledger.json")["entries"] == before


def test_an_evened_out_file_needs_its_shares_declared(table, tmp_path, capsys):
    patients().groupby("outcome").head(500).to_csv(path := tmp_path / "even.csv", index=False)
    flags = {**table, "data": path, "output_dir": tmp_path / "out", "reject_cost": 0.2}
    assert tfdpsc("run", **flags) == 2
    assert "exactly 500 rows each" in capsys.readouterr().err and spends(tmp_path / "out") == []
    assert tfdpsc("run", **flags, class_shares="sick:0.1") == 2
    assert "none of the model's classes" in capsys.readouterr().err
    assert spends(tmp_path / "out") == []


@pytest.mark.slow
def test_figures_are_for_the_declared_shares_and_a_finished_run_needs_them_too(table, tmp_path):
    patients(20_000).groupby("outcome").head(2000).to_csv(
        path := tmp_path / "even.csv", index=False
    )
    out = tmp_path / "out"
    assert train_and_evaluate(**{**table, "data": path}, output_dir=out) == 0
    assert tfdpsc("evaluate", output_dir=out, target_precision="ill:yes:0.15") == 2
    flags = {"target_precision": "ill:yes:0.15", "class_shares": "ill:yes:0.05"}
    assert tfdpsc("evaluate", output_dir=out, **flags) == 0
    test = read(out / "summary.json")["test"]
    assert test["majority_accuracy"] == pytest.approx(0.95) and test["brier"] < 0.05 * 0.95
    assert 0.15 < test["certificates"][0]["measured"] < 0.7


@pytest.mark.slow
def test_with_people_promises_count_rows_unless_told_otherwise(table, tmp_path):
    visits = patients(12_000).assign(id=np.arange(12_000) // 2)
    visits.to_csv(path := tmp_path / "visits.csv", index=False)
    out = tmp_path / "out"
    flags = {**table, "data": path, "group_column": "id", "target_class_risk": "0.3"}
    assert train_and_evaluate(**flags, output_dir=out) == 0
    for check in read(out / "summary.json")["test"]["certificates"]:
        assert "a new row (counting at most 2 for one person)" in check["sentence"]
    assert tfdpsc("evaluate", output_dir=out, certify_per="person") == 3
    assert tfdpsc("evaluate", output_dir=out, certify_per="person", total_epsilon=5) == 0
    for check in read(out / "summary.json")["test"]["certificates"]:
        assert "a random row of a new person" in check["sentence"]


def test_subgroups_by_categories_values_and_cuts():
    sex = Column("a:b", "a_b", "category", categories=("F", "other"))
    schema = Schema("table", ("x", "y"), columns=(sex, Column("n", "n", "number", (0, 1))))
    records = Records({"a:b": ["f", "M", "", "other"], "n": ["39.9", "40", "", "60"]})
    for text, names in {
        "a:b": ["F", "other", "other", "other"],
        "a:b:m, F": ["F", "m", "other", "other"],
        "n@40,60": ["under 40", "40 to under 60", "other", "60 or more"],
    }.items():
        found = Subgroups.parse(text, schema)
        assert [found.names[index] for index in found.indices(records, schema)] == names
        is_first = found.indices(records, schema) == found.names.index(names[0])
        assert is_first.tolist() == [True, False, False, False]
    for text in ("n", "n@60,40", "n@old", "n:"):
        with pytest.raises(InputError):
            Subgroups.parse(text, schema)


def test_cuts_read_a_dropped_column_as_an_input_is_read():
    written = ["400", "800", "1,200", "45,000", "$300", "none"]
    records = Records({"a": np.array(["1"] * 6)}, dropped={"income": CellArray.of(written)})
    columns = (Column("a", "a", "number", (0, 1)),)
    schema = Schema("table", ("x", "y"), columns=columns, spelling=Spelling("point"))
    assert Subgroups("income", cuts=(500,)).indices(records, schema).tolist() == [0, 1, 1, 1, 0, 2]


@pytest.mark.slow
def test_python_certifies_by_the_subgroups_as_they_are_now(tmp_path):
    rows, held = patients().drop(columns="site"), patients(seed=1)
    classifier = fit(None, rows, "outcome", steps=30, output_dir=tmp_path)
    target = {"target_risk": 0.3, "certify_by": "site:north,south"}
    held["site"] = held["site"].replace("tiny", "north")
    for _ in range(2):
        classifier.calibrate(held, "outcome", **target)
    assert spends(tmp_path).count("calibration") == 1
    with pytest.raises(UnmetError, match="south"):
        classifier.calibrate(held.assign(site="north"), "outcome", **target, total_epsilon=5)
