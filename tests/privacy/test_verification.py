"""What the report claims, and the forgeries that `verify` refuses with all checksums redone."""

import json
import math
import shutil
import subprocess
import sys
import tarfile

import pytest
from scipy import optimize, stats

from tests.support import ROOT, read, tfdpsc
from tfdpsc import files
from tfdpsc.components import publishing
from tfdpsc.components.run import Run
from tfdpsc.privacy import accounting, comparison, report, tf_privacy
from tfdpsc.privacy.budget import split_budget
from tfdpsc.privacy.events import Gaussian, Part, Pure, Spend
from tfdpsc.privacy.report_text import render_text
from tfdpsc.privacy.settings import PrivacySettings

pytestmark = pytest.mark.unchecked


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ROOT / "tests/compatibility/frozen/feddd52.tar.xz") as archive:
        archive.extractall(folder, filter="tar")
    return folder


@pytest.fixture
def shipped(released, tmp_path, monkeypatch):
    """Returns a copy of a run's pushed version, with its first report or with one of today."""
    monkeypatch.chdir(released)

    def copy(name, version=3):
        out = shutil.copytree(released / name, tmp_path / name)
        if version == 3:
            fresh = publishing.privacy_report(Run.load(out))
            fresh["model_keras_sha256"] = files.sha256_of(out / "model.keras")  # The old file.
            files.write_json(out / "privacy.json", report.seal(fresh, out / "serving/1"))
        return out / "serving/1"

    return copy


def forge(folder, change=lambda stored: None, text=lambda words: words):
    stored = read(folder / report.REPORT_PATH)
    change(stored)
    (folder / report.TEXT_PATH).write_text(text(render_text(stored)), encoding="utf-8")
    stored["files"] = report.shipped_hashes(folder)
    stored["checksum"] = report.checksum(stored)
    (folder / report.REPORT_PATH).write_text(json.dumps(stored))


def part(index, **fields):
    return lambda stored: stored["spends"][index]["part"].update(fields)


def event(index, **fields):
    return lambda stored: stored["spends"][index]["event"].update(fields)


def section(name, **fields):
    return lambda stored: stored[name].update(fields)


FORGERIES = [
    ("arrays", section("training", insecure_seed=True), "seeded"),
    ("arrays", lambda r: r["spends"].pop(), "no calibration spend"),
    ("public_split", lambda r: r["public"].pop(), "no calibration spend"),
    ("arrays", lambda r: r.update(selection=None), "states none"),
    ("arrays", part(1, low=0.85, high=1.0), "calibration spend is on the wrong part"),
    ("arrays", part(1, low=1.0, high=2.0), "calibration spend is on the wrong part"),
    ("arrays", event(1, sampling_prob=0.5), "from a whole split"),
    ("arrays", lambda r: r["spends"].append({**r["spends"][1], "purpose": "x"}), "unknown purpose"),
    ("arrays", lambda r: r["spends"].pop(0), "no spend pays for the weights"),
    ("arrays", lambda r: r.update(adjacency="any change to the data"), "adjacency"),
    ("arrays", lambda r: r.update(target_epsilon=0), "above its target"),
    ("arrays", lambda r: r["public"].pop(0), "N is not"),
    ("arrays", section("selection", confidence=1.0), "not a probability"),
    ("arrays", section("epsilon_by_accountant", best=0.1), "unknown accountant"),
    ("arrays", section("privacy", accountant="pld"), "epsilon is given as"),
    ("tuned", section("privacy", accountant="pld"), "headline names the pld"),
    ("scatter", lambda r: r["spends"].pop(0), "classes are neither"),
    ("people", lambda r: r["public"].pop(4), "encodings are neither"),
    ("scatter", part(0, low=2.0, high=3.0), "discovery spend is on the wrong part"),
    ("scatter", event(0, delta=0.0), "δ of its threshold"),
    ("ensemble", section("training", partitioned=False), "one training split"),
    ("ensemble", part(1, low=0.33, high=0.655), "equal shards"),
    ("pate", part(0, low=0.5), "labelling spend is not on"),
]


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize(("name", "change", "words"), FORGERIES)
def test_a_contradiction_is_refused(shipped, capsys, version, name, change, words):
    folder = shipped(name, version)
    forge(folder, change)
    assert tfdpsc("verify", model_dir=folder) == 3
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda r: r.update(replace_one_epsilon=3.0), "replace_one_epsilon is given"),
        (section("privacy", sampling_prob=0.0), "cannot be recomputed"),
        (lambda r: r.update(pld_falls_back=True), "falls back"),
        (lambda r: r["not_covered"].pop(0), "shortened"),
        (lambda r: r.update(format_version=2), "shortened"),
        (section("training", means={"feature_mean": 10**6}), "the means"),
        (lambda r: r.update(format_version=1), "a later format"),
    ],
)
def test_a_contradiction_in_the_newer_keys_is_refused(shipped, capsys, change, words):
    folder = shipped("arrays")
    forge(folder, change)
    assert tfdpsc("verify", model_dir=folder) == 3
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("version", [1, 3])
def test_a_text_with_another_epsilon_is_refused(shipped, capsys, version):
    folder = shipped("arrays", version)
    forge(folder)
    assert tfdpsc("verify", model_dir=folder) == 0
    assert ("CHANGELOG.md" in capsys.readouterr().out) == (version == 1)
    forge(folder, text=lambda words: words.replace("ε = 2.", "ε = 0."))
    assert tfdpsc("verify", model_dir=folder) == 3
    assert "does not say what" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["scatter", "people", "ensemble", "pate", "tuned", "public_split"])
def test_a_true_report_verifies_and_names_its_limits(shipped, capsys, name):
    assert tfdpsc("verify", model_dir=shipped(name)) == 0
    done, limits = capsys.readouterr().out.split("This cannot check:")
    assert "model.keras matches" in done
    assert "nothing is signed" in limits


def test_each_format_is_held_to_its_list_of_what_is_not_covered(shipped, tmp_path, capsys):
    today = " ".join(read(shipped("arrays") / report.REPORT_PATH)["not_covered"])
    assert "float32" in today and "people who repeat" in today and "floating-point" not in today

    with tarfile.open(ROOT / "tests/compatibility/frozen/c88985b.tar.xz") as archive:
        archive.extractall(tmp_path / "second", filter="tar")
    reports = sorted((tmp_path / "second").glob(f"*/serving/*/{report.REPORT_PATH}"))
    folder = next(path for path in reports if read(path)["format_version"] == 2).parents[1]
    assert tfdpsc("verify", model_dir=folder) == 0
    forge(folder, lambda stored: stored["not_covered"].pop(5))
    assert tfdpsc("verify", model_dir=folder) == 3
    assert "shortened" in capsys.readouterr().err


@pytest.mark.slow
def test_model_keras_is_checked_wherever_it_is_at_hand(shipped, tmp_path, capsys):
    folder = shipped("arrays")
    out, alone = folder.parents[1], shutil.copytree(folder, tmp_path / "alone")
    ways = [
        {"model_dir": folder},
        {"model_dir": out},
        {"model_dir": alone, "keras_file": out / "model.keras"},
    ]
    assert [tfdpsc("verify", **way) for way in ways] == [0, 0, 0]
    (out / "model.keras").write_bytes(b"another model")
    assert [tfdpsc("verify", **way) for way in ways] == [3, 3, 3]

    forge(folder, section("selection", threshold=0.1))  # The folder now describes another version.
    assert [tfdpsc("verify", model_dir=path) for path in (alone, folder)] == [0, 0]
    assert capsys.readouterr().out.count("Name it with --keras_file") == 2
    assert tfdpsc("verify", model_dir=alone, keras_file=tmp_path / "absent") == 2


def test_an_output_folder_is_checked_with_or_without_a_version(shipped, released, capsys):
    folder = shipped("arrays")
    (folder / "saved_model.pb").write_bytes(b"")
    assert tfdpsc("verify", model_dir=folder.parents[1]) == 3
    assert tfdpsc("verify", model_dir=released / "python") == 0
    shown = capsys.readouterr().out
    assert "holds no hash" in shown and "any SavedModel" in shown
    assert tfdpsc("verify", model_dir="python", keras_file="python/model.keras") == 2


@pytest.mark.parametrize("version", [1, 3])
def test_a_split_without_protection_is_named_beside_the_claim(shipped, capsys, version):
    folder = shipped("public_split", version)
    assert tfdpsc("verify", model_dir=folder) == 0
    words = "does NOT cover the records of the calibration split"
    assert words in capsys.readouterr().out.split("VERIFIED")[1]
    guarantee = (folder / report.TEXT_PATH).read_text("utf-8").split("\n\n")[min(version, 2)]
    assert (words in guarantee) == (version == 3)


def test_public_calibration_data_from_its_own_file_takes_nothing_from_the_claim(shipped, capsys):
    folder = shipped("public_split")
    fact = "the calibration split, from a file of its own: its records have NO protection"
    forge(folder, lambda stored: stored.update(public=[*stored["public"][:-1], fact]))
    assert tfdpsc("verify", model_dir=folder) == 0
    assert "NOT cover" not in capsys.readouterr().out


def test_calibration_charged_in_sequence_verifies_with_a_warning(shipped, monkeypatch, capsys):
    build = report.build_report

    def repeating(budget, spends, others, **facts):
        training, calibration = spends
        whole = Part(training.part.partition, 0.0, 2.0)
        facts["public"].append("the size of the held-out calibration set, and that it repeats")
        return build(
            budget, [training, Spend("calibration", calibration.event, whole)], [], **facts
        )

    monkeypatch.setattr(report, "build_report", repeating)
    assert tfdpsc("verify", model_dir=shipped("arrays")) == 0
    assert "ε is above its target of 3" in capsys.readouterr().out


@pytest.mark.slow
def test_verify_imports_no_tensorflow(shipped):
    code = (
        "import sys; from tfdpsc.launch.main import main; "
        "sys.exit(main(sys.argv[1:]) or 'tensorflow' in sys.modules)"
    )
    command = [sys.executable, "-c", code, "verify", f"--model_dir={shipped('people')}"]
    assert subprocess.run(command, capture_output=True, check=False).returncode == 0


def test_a_report_on_people_quotes_only_what_applies(shipped):
    folder = shipped("people")
    stored, text = read(folder / report.REPORT_PATH), (folder / report.TEXT_PATH).read_text("utf-8")
    assert stored["adjacency"] == "zero out one person"
    assert f"ε is at most {stored['replace_one_epsilon']:g}" in text
    assert ("Epsilon assuming Poisson sampling" in text) == tf_privacy.is_installed()
    assert not any(words in text for words in ("user", "once per epoch"))
    assert "ledger.json" in text.split("Not covered")[1]


def spent(*events):
    return [Spend("training", event, Part("key")) for event in events]


@pytest.mark.parametrize("noise", [0.5, 1.5, 20.0])
def test_the_replace_one_epsilon_bounds_the_exact_one_closely(noise):
    shift = 2 / noise  # A replacement moves the sum by 2.

    def delta_at(e):
        tail = stats.norm.logcdf(-shift / 2 - e / shift)
        return stats.norm.cdf(shift / 2 - e / shift) - math.exp(e + tail)

    exact = optimize.brentq(lambda e: delta_at(e) - 1e-5, 0, 100)
    assert exact < accounting.replace_one_epsilon(spent(Gaussian(noise)), 1e-5) < 1.4 * exact


def test_the_replace_one_epsilon_minds_each_events_own_delta():
    plain, some, much = (
        accounting.replace_one_epsilon(spent(Gaussian(1.5, delta=own)), 1e-5)
        for own in (0, 5e-8, 1e-6)
    )
    assert plain < some < much == math.inf
    fixed = spent(Gaussian(3.0, replace_one=True))
    assert accounting.replace_one_epsilon(fixed, 1e-5) == accounting.total_epsilon(fixed, 1e-5)


@pytest.mark.parametrize(
    ("noise", "others", "falls_back"),
    [(2.0, [], False), (0.1, [], True), (2.0, spent(Pure(0.1)), True)],
)
def test_pld_says_when_its_figure_is_renyis(capsys, noise, others, falls_back):
    flags = {"noise_multiplier": noise, "steps": 10, "batch_size": 500, "accountant": "pld"}
    budget = split_budget(PrivacySettings(**flags), 1000)
    facts = {"unit": "record", "num_units": 1000, "updates": [10], "public": [], "selection": None}
    stored = report.seal(report.build_report(budget, spent(budget.plan.event), others, **facts))
    for shown in (render_text(stored), str(report.Privacy(**stored["privacy"]))):
        assert ("falling back on rdp" in " ".join(shown.split())) == falls_back
    assert tfdpsc("plan", num_examples=1000, **flags) == 0
    is_large = budget.epsilon > 200
    assert ("falling back on rdp" in capsys.readouterr().out) == is_large
    assert (comparison.table(budget)["poisson"][0] is None) == is_large
