"""Warnings, --strict, --report_by and `assess`, through the commands."""

import json
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest

import tfdpsc as library
from tests import support
from tests.support import read, spends, tfdpsc
from tfdpsc import files

pytestmark = pytest.mark.unchecked

SHORT = {"steps": 40, "num_checkpoints": 2}


def visits(people, seed):
    """Two rows a person. The label follows `dose`, and is wrong for one person in twenty."""
    generator = np.random.default_rng(seed)
    dose = generator.normal(size=people)
    table = pd.DataFrame(
        {
            "patient": [f"p{seed}-{n}" for n in range(people)],
            "dose": dose.round(2),
            "ward": generator.choice(["east", "west"], people),
            "age": generator.integers(20, 80, people),
            "y": np.where((dose > 0) ^ (generator.random(people) < 0.05), "yes", "no"),
        }
    )
    return pd.concat([table, table], ignore_index=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    visits(4000, 0).to_csv(folder / "visits.csv", index=False)
    flags = {"label": "y", "group_column": "patient", "drop_columns": "age", "target_risk": 0.15}
    assert (
        tfdpsc("run", data=folder / "visits.csv", output_dir=folder / "out", **flags, **SHORT) == 0
    )
    return folder / "out"


@pytest.fixture
def assess(run, tmp_path, capsys):
    def assess(table, output_dir=run, **flags):
        table.to_csv(tmp_path / "new.csv", index=False)
        capsys.readouterr()
        status = tfdpsc(
            "assess", output_dir=output_dir, data=tmp_path / "new.csv", json=True, **flags
        )
        shown = capsys.readouterr()
        return status, json.loads(shown.out) if shown.out else shown.err

    return assess


@pytest.mark.xdist_group("judged")
class TestAFinishedRun:
    def test_subgroups_are_free_and_the_certificate_stands_beside_its_unit(self, run, capsys):
        before, report = spends(run), read(run / "privacy.json")
        assert tfdpsc("evaluate", output_dir=run, report_by="age,ward", strict=True) == 0
        summary, shown = read(run / "summary.json"), capsys.readouterr().out
        assert (summary["warnings"], summary["pushed_version"]) == ([], 1)
        assert (spends(run), read(run / "privacy.json")) == (before, report)
        assert list(summary["subgroups"]["ward"]) == ["east", "west"]
        counts = [own["count"] for own in summary["subgroups"]["age"].values()]
        assert (len(counts), sum(counts)) == (6, summary["test"]["count"])
        for words in ("counting rows and not people", "a new row", "60 to 69"):
            assert words in shown
        card = (run / "report.html").read_text()
        assert "60 to 69" in card and card.index("<h3>dose</h3>") < card.index("<h3>ward</h3>")

    def test_assess_gives_the_reports_figures_and_changes_nothing(self, run, assess):
        before = files.hash_tree(run)
        status, found = assess(visits(500, 1), report_by="age")
        assert (status, list(found)) == (0, ["test", "per_class", "subgroups", "warnings"])
        assert found["test"].keys() == {
            *read(run / "summary.json")["test"],
            "drift",
            "unknown_labels",
        }
        assert found["warnings"] == [] and found["test"]["auroc"] > 0.9
        assert found["test"]["certificates"][0]["measured"] < 0.15
        assert files.hash_tree(run) == before

    def test_a_contradiction_is_counted_by_person(self, assess):
        table = visits(500, 2)
        flipped = table.assign(y=table["y"].map({"yes": "no", "no": "yes"}))
        one_person = flipped[flipped["dose"].between(1, 1.2)][:1]
        status, found = assess(pd.concat([table, *[one_person] * 500]))
        assert (status, found["warnings"]) == (0, []) and found["test"]["selective_accuracy"] < 0.7
        status, found = assess(pd.concat([table, flipped]))
        assert status == 3 and "contradicted" in found["warnings"][0]

    def test_drift_needs_no_labels(self, assess):
        table = visits(500, 3).drop(columns="y")
        status, found = assess(table.replace("east", "north"), report_by="ward")
        assert status == 3 and "unknown values in 'ward'" in " ".join(found["warnings"])
        assert found["test"]["accuracy"] is None and "north" in found["subgroups"]["ward"]

    @pytest.mark.slow
    def test_the_serving_folder_alone(self, run, assess, tmp_path):
        copy = shutil.copytree(run / "serving", tmp_path / "copy/serving").parent
        table = visits(500, 4)
        status, found = assess(table.assign(y="no"), copy)
        assert status == 0 and "Give --group_column" in found["warnings"][-1]
        assert assess(table.assign(y="no"), copy, group_column="patient")[0] == 3
        status, found = assess(
            table.assign(dose=table["dose"].where(table["age"] < 60, "?!")), copy
        )
        assert status == 3 and "rejected inputs" in found["warnings"][0]

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "flags, labels, cause",
        [
            ({"version": 9}, "no", "no pushed model 9"),
            ({"report_by": "sex"}, "no", "no column 'sex'"),
            ({"label": "outcome"}, "no", "Correct --label"),
            ({}, "maybe", "is one of the model's classes"),
        ],
    )
    def test_bad_input(self, assess, flags, labels, cause):
        status, message = assess(visits(20, 5).assign(y=labels), **flags)
        assert status == 2 and cause in message


def guesswork(classes, rows=3000):
    x, _ = support.blobs(rows)
    return x, np.random.default_rng(1).integers(classes, size=rows)


@pytest.mark.parametrize("classes", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_useless_model_is_told_first_and_stopped(quick, tmp_path, capsys, classes):
    out, (x, y) = quick["output_dir"], guesswork(classes)
    np.savez(tmp_path / "noise.npz", x=x, y=y)
    quick |= {"data": tmp_path / "noise.npz", "classes": ",".join(map(str, range(classes)))}
    assert tfdpsc("train", **quick) == 0
    assert "not evaluated" in read(out / "summary.json")["warnings"][0]
    capsys.readouterr()
    assert tfdpsc("export", output_dir=out) == 3 and not (out / "serving").exists()
    assert capsys.readouterr().out.startswith("Nothing was pushed. The model is not clearly better")
    assert "not clearly better" in read(out / "summary.json")["warnings"][0]


@pytest.mark.slow
@pytest.mark.parametrize("is_public", [False, True])
def test_a_test_file_stops_a_push_with_noise_unless_it_is_public(quick, tmp_path, is_public):
    out, (x, y) = quick["output_dir"], support.blobs(600, seed=5)
    np.savez(tmp_path / "test.npz", x=x, y=(y + 1) % 3)
    public = {"public": "test"} if is_public else {}
    assert tfdpsc("run", **quick, test_data=tmp_path / "test.npz", **public) == 3
    assert not (out / "serving").exists() and ("testing" in support.all_spends(out)) != is_public


@pytest.mark.slow
def test_python_logs_the_warnings(caplog):
    x, y = guesswork(2)
    classifier = library.fit(None, x[:1500], y[:1500], classes=[0, 1], **SHORT)
    assert "not clearly better" not in caplog.text
    classifier.calibrate(x[1500:], y[1500:])
    assert "not clearly better" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name, data", [("arrays", "blobs.npz"), ("people", "visits.csv")])
def test_assess_reads_the_first_releases_folders(tmp_path, capsys, name, data):
    with tarfile.open(support.ROOT / "tests/compatibility/frozen/feddd52.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    before = files.hash_tree(tmp_path)
    assert tfdpsc("assess", output_dir=tmp_path / name, data=tmp_path / data) == 0
    shown = capsys.readouterr().out
    assert ("Measured:" if name == "arrays" else "each person once") in shown
    assert "not at hand" not in shown and files.hash_tree(tmp_path) == before


@pytest.mark.slow
def test_python_under_strict_exports_no_useless_model(tmp_path):
    x, y = guesswork(2)
    classifier = library.fit(None, x[:2000], y[:2000], classes=[0, 1], strict=True, **SHORT)
    with pytest.raises(library.UnmetError, match="not clearly better"):
        classifier.calibrate(x[2000:], y[2000:]).export(tmp_path / "serving")
    assert not (tmp_path / "serving").exists()
