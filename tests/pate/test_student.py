"""PATE from the command line and from Python."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.naive_bayes import GaussianNB

import tfdpsc
from tests import support
from tests.support import blobs, executions, read, spends
from tfdpsc.privacy import report

pytestmark = [pytest.mark.unchecked, pytest.mark.xdist_group("pate")]


@pytest.fixture(scope="module")
def flags(tmp_path_factory, blobs_file):
    folder = tmp_path_factory.mktemp("pate")
    x, y = blobs(400, seed=1)
    np.savez(folder / "public.npz", x=x, y=(y + 1) % 3)  # Wrong labels, which must go unread.
    flags = {"data": blobs_file, "public_data": folder / "public.npz", "output_dir": folder / "out"}
    flags |= {"teachers": 120, "steps": 60, "num_checkpoints": 4, "teacher_steps": 30}
    assert support.tfdpsc("pate", **flags) == 0
    return flags


def test_the_student_ships_within_the_budget(flags):
    out = flags["output_dir"]
    summary = read(out / "summary.json")
    assert 2.99 < summary["privacy"]["epsilon"] == summary["privacy"]["ledger_epsilon"] <= 3
    assert summary["test"]["selective_accuracy"] > summary["test"]["accuracy"] > 0.7
    assert spends(out) == ["labelling", "calibration"]
    assert support.tfdpsc("verify", model_dir=out / "serving/1") == 0
    assert tfdpsc.load(out).predict(blobs(7)[0]).score.shape == (7,)


def test_no_teacher_and_no_data_dependent_figure_is_shared(flags):
    out = flags["output_dir"]
    assert read(out / "summary.json")["pate"]["data_dependent_epsilon"] > 0
    for path in (out / "privacy.json", out / "ledger.json", *out.glob("serving/1/assets.extra/*")):
        assert b"data_dependent" not in path.read_bytes()
    assert [p.name for p in out.glob("pipeline/TeacherTrainer/votes/1/*")] == ["votes.npy"]
    labelling, calibration, _ = (spend["part"] for spend in read(out / "privacy.json")["spends"])
    assert labelling["high"] <= calibration["low"]


def test_a_new_target_asks_no_teacher_again(flags):
    assert support.tfdpsc("pate", **flags, target_coverage=0.5) == 0
    assert executions(flags["output_dir"], "Labeller") == 1


def test_verify_notices_other_caps(flags, tmp_path):
    folder = shutil.copytree(flags["output_dir"] / "serving/1", tmp_path / "1")
    stored = read(folder / report.REPORT_PATH)
    stored["pate"]["max_answers"] *= 2
    stored["checksum"] = report.checksum(stored)
    (folder / report.REPORT_PATH).write_text(json.dumps(stored))
    assert support.tfdpsc("verify", model_dir=folder) == 3


def test_private_rows_are_not_taken_as_public(flags, tmp_path, capsys):
    wrong = {**flags, "public_data": flags["data"], "output_dir": tmp_path}
    assert support.tfdpsc("pate", **wrong) == 2
    assert "repeats protected records" in capsys.readouterr().err
    assert spends(tmp_path) == []


@pytest.mark.slow
def test_a_table_with_any_estimator(tmp_path):
    x, y = blobs(5000)
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "c": x[:, 2], "kind": np.array([*"pqr"])[y]})
    options = {"teacher": GaussianNB(), "teachers": 130, "steps": 100, "output_dir": tmp_path}
    student = tfdpsc.fit_pate(None, table[:4000], "kind", table[4000:4500], **options)
    answers = student.calibrate(table[4500:], "kind", target_coverage=1).predict(table[4500:])
    assert np.mean(answers.label == table["kind"][4500:]) > 0.6
    assert spends(tmp_path) == ["schema discovery", "labelling", "calibration"]
    assert student.privacy.epsilon <= 3


def test_a_committee_answers_until_its_budget_is_spent(tmp_path):
    options = {"teachers": 100, "aggregator": "gnmax", "max_answers": 30, "classes": [0, 1, 2]}
    options |= {"ledger": tmp_path / "ledger.json", "total_epsilon": 3}
    committee = tfdpsc.fit_teachers(GaussianNB(), *blobs(3000), **options)
    assert spends(tmp_path) == ["labelling"] and 2.99 < committee.privacy.epsilon <= 3
    x, y = blobs(40, seed=1)
    answers = np.concatenate([committee.predict(x[:1]), committee.predict(x[1:])])
    assert np.mean(answers[:30] == y[:30]) > 0.6 and (answers[30:] == -1).all()
    with pytest.raises(tfdpsc.UnmetError, match="spent"):
        committee.predict(x[:1])
    with pytest.raises(tfdpsc.UnmetError, match="past its total"):
        tfdpsc.fit_teachers(GaussianNB(), *blobs(3000), **options)
