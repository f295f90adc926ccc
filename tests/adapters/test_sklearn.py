"""PrivateClassifier under scikit-learn's habits: cloning, pipelines, pickles and its checks."""

import copy
import math
import pickle
import re
import runpy
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from tests.support import ROOT, blobs, read
from tfdpsc import InputError, UnmetError
from tfdpsc.sklearn import PrivateClassifier

pytestmark = pytest.mark.unchecked
QUICK = {"steps": 10, "num_checkpoints": 1, "method": "sr"}


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.slow
def test_the_guide_and_its_pickle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = runpy.run_path(str(ROOT / "examples/make_patients.py"))["patients"](0)
    table.loc[:20:4, ["ward", "readmitted"]] = ["Quillfeather", "a long and rare outcome"]
    table.to_csv("patients.csv", index=False)
    page, names = (ROOT / "docs/guides/sklearn.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    model, x, y, accepted = (names[name] for name in ("model", "X_test", "y_test", "accepted"))
    assert list(model.classes_) == ["no", "yes"] and list(model.feature_names_in_) == list(x)
    is_right = model.predict(x) == y
    assert (accepted & ~is_right).groupby(y).mean()[["no", "yes"]].max() < 0.17
    assert (accepted & is_right)[y == "yes"].mean() > 0.4 and model.score(x, y) == is_right.mean()
    assert set(model.predict(x[~accepted])) <= {"no", "yes"} and model.privacy_.epsilon <= 3

    (key,) = tmp_path.glob("tfdpsc-*/pipeline/ExampleGen/**/key.json")
    for secret in (
        "Quillfeather",
        "rare outcome",
        read(key)["key"],
        str(tmp_path),
        "tfdpsc-budget",
    ):
        assert secret.encode() not in names["shareable"]
    shipped = {p.read_bytes() for p in (tmp_path / "serving/1").rglob("*") if p.is_file()}
    assert set(model.__getstate__()["export"].values()) == shipped

    code = "m, x = p.load(open('in', 'rb')); p.dump(m.predict_proba(x), open('out', 'wb'))"
    (tmp_path / "in").write_bytes(pickle.dumps((model, x)))
    subprocess.run([sys.executable, "-c", f"import pickle as p; {code}"], check=True)
    there = pickle.loads((tmp_path / "out").read_bytes())
    np.testing.assert_allclose(there, model.predict_proba(x), atol=1e-5)
    with pytest.raises(InputError, match="only predicts"):
        clone(pickle.loads(names["shareable"])).fit(x, y)


@pytest.mark.slow
def test_clones_and_copies_share_one_budget_across_processes(tmp_path):
    (x, y), model = blobs(3000), PrivateClassifier(options=QUICK)
    early_copy, y = copy.deepcopy(model), np.array([10, -1, 2])[y]
    model.fit(x, y)
    assert model.classes_.tolist() == [-1, 2, 10] and model.score(x, y) > 0.7
    assert (model.classes_[model.predict_proba(x).argmax(axis=1)] == model.predict(x)).all()
    (ledger,) = tmp_path.glob("tfdpsc-budget-*/ledger.json")
    spent = ledger.read_bytes()
    model.fit(x, y)  # The same fit again is free.
    for other in (model, early_copy):
        with pytest.raises(UnmetError, match=r"tfdpsc\.tune"):
            other.fit(x[:, 1:], y)
    assert model.score(x, y) > 0.7
    with pytest.raises(UnmetError, match=r"tfdpsc\.tune"):
        cross_val_score(model, x, y, cv=2, n_jobs=2, error_score="raise")
    with pytest.raises(ValueError, match=r"(?s)All the 2 fits failed.*tfdpsc\.tune"):
        GridSearchCV(model, {"epsilon": [1.0]}, cv=2).fit(x, y)
    assert ledger.read_bytes() == spent


def test_a_clone_that_cannot_reach_the_budget_is_refused(tmp_path, monkeypatch):
    sent = pickle.dumps(PrivateClassifier())
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "elsewhere"))
    with pytest.raises(InputError, match="another machine"):
        pickle.loads(sent).fit(*blobs())


def test_a_scaler_before_it_is_refused(tmp_path):
    with pytest.raises(InputError, match="standardised"):
        make_pipeline(StandardScaler(), PrivateClassifier()).fit(*blobs())
    assert not list(tmp_path.glob("**/ledger.json"))


RANDOM = "It wants two fits to agree, but splits, batches and noise are secret and never repeat."
RULED_OUT = dict.fromkeys(
    ("check_classifier_data_not_an_array", "check_pipeline_consistency"), RANDOM
)
# The checks fit clones dozens of times on 10 to 300 scaled rows, which no finite budget allows.
UNPROTECTED = PrivateClassifier(
    epsilon=math.inf, options={**QUICK, "steps": 100, "public": "scaling"}
)
# scikit-learn leaves these out for an estimator that is random, or runs them only on its own.
FURTHER_CHECKS = [
    estimator_checks.check_methods_sample_order_invariance,
    estimator_checks.check_methods_subset_invariance,
    estimator_checks.check_dataframe_column_names_consistency,
]


@pytest.mark.slow
@estimator_checks.parametrize_with_checks(
    [UNPROTECTED], expected_failed_checks=lambda estimator: RULED_OUT
)
def test_scikit_learns_own_checks(estimator, check):
    check(PrivateClassifier(**estimator.get_params()))  # With a budget in this test's folder.


@pytest.mark.slow
@pytest.mark.parametrize("check", FURTHER_CHECKS)
def test_further_checks(check, monkeypatch):
    def alike(x, y, **options):  # A row's place in its batch can change float32's last bit.
        assert_allclose_dense_sparse(x, y, **options | {"atol": 2e-7})

    assert_allclose_dense_sparse = estimator_checks.assert_allclose_dense_sparse
    monkeypatch.setattr(estimator_checks, "assert_allclose_dense_sparse", alike)
    check("PrivateClassifier", PrivateClassifier(**UNPROTECTED.get_params()))
