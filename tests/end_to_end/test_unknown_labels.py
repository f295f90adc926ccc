"""Inputs that belong to no class, from `assess` to a change of score."""

import json

import numpy as np
import pytest

from tests.support import spends, tfdpsc, train_and_evaluate

pytestmark = pytest.mark.unchecked


def topics(rows, seed, foreign=0):
    """Eight classes in alike pairs. A foreign input is a faint likeness of one class alone."""
    generator, own = np.random.default_rng(seed), np.eye(8)
    y = generator.integers(0, 8, rows + foreign)
    x = np.hstack([own[y], 3 * np.eye(4)[y // 2]]) + 0.4 * generator.normal(size=(len(y), 12))
    x[rows:] = np.hstack([1.5 * own[y[rows:]], np.eye(4)[y[rows:] // 2]])
    names = np.where(np.arange(len(y)) < rows, np.array([*"abcdefgh"])[y], "other")
    return x.astype(np.float32), names


@pytest.mark.slow
def test_assess_points_to_the_top_logit_and_the_change_is_free(tmp_path, capsys):
    (x, y), (new_x, new_y), out = topics(8000, 0), topics(1000, 1, 1000), tmp_path / "out"
    np.savez(tmp_path / "train.npz", x_train=x, y_train=y, class_names=[*"abcdefgh"])
    np.savez(tmp_path / "new.npz", x=new_x, y=new_y)
    flags = {"epsilon": 8, "steps": 100, "num_checkpoints": 2, "method": "sr", "insecure_seed": 0}
    assert tfdpsc("run", data=tmp_path / "train.npz", output_dir=out, **flags) == 0

    def assessed(**flags):
        capsys.readouterr()
        assert tfdpsc("assess", output_dir=out, data=tmp_path / "new.npz", **flags) == 0
        return capsys.readouterr().out

    before, paid = json.loads(assessed(json=True)), spends(out)
    foretold = before["test"]["unknown_labels"]["scores"]["top_logit"]
    assert before["test"]["unknown_labels"]["rejected"] < 0.5
    assert any("--method=top_logit" in warning for warning in before["warnings"])

    assert tfdpsc("export", output_dir=out, method="top_logit") == 0
    assert spends(out) == paid
    after = json.loads(assessed(json=True))
    found = after["test"]["unknown_labels"]
    assert found["auroc"] == pytest.approx(foretold["auroc"], abs=1e-3)
    assert found["count"] == 1000 and found["rejected"] > 0.9
    assert found["known_rejected"] == pytest.approx(0.2, abs=0.1)
    assert not any("Drift" in text or "target coverage" in text for text in after["warnings"])
    shown = assessed()
    assert "Of 1,000 inputs whose labels it does not know" in shown and "'other'" in shown


@pytest.mark.slow
def test_a_run_from_before_the_top_logit_pays_for_it_only_when_asked(quick, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("tfdpsc.selection.settings.FREE_METHODS", ("sr", "sctd", "sctd_soft"))
        assert train_and_evaluate(**quick) == 0
    assert tfdpsc("evaluate", **quick, method="sctd") == 0
    assert spends(quick["output_dir"]) == ["training", "calibration"]
    for method in ("top_logit", "sr", "top_logit"):
        assert tfdpsc("evaluate", **quick, method=method, total_epsilon=5) == 0
        assert spends(quick["output_dir"]) == ["training", "calibration", "calibration"]
    assert "reads calibration data again" in capsys.readouterr().err
