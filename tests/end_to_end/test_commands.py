import csv
import json
import math
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from tests import seeding, support
from tests.support import executions, read, spends, tfdpsc, train_and_evaluate
from tfdpsc.launch.main import main
from tfdpsc.privacy import report

ROOT = Path(__file__).parents[2]


def suggested(shown):
    """Returns the arguments of the next command, as a shell reads them."""
    return shlex.split(shown.split("\nNext, ")[1].splitlines()[1])[1:]


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("default") / "my out"
    command = [*seeding.PYTHON, ROOT / "launch/run.py", f"--output_dir={out}"]
    return out, subprocess.run(command, capture_output=True, text=True, check=True)


@pytest.mark.xdist_group("default_run")
class TestDefaultRun:
    def test_result(self, default_run):
        out, process = default_run
        summary = read(out / "summary.json")
        assert summary["test"]["accuracy"] > 0.82
        assert {"sr", "sctd", "sctd_soft"} <= summary["methods"].keys()
        assert 2.99 < summary["privacy"]["epsilon"] <= 3
        assert "ε = 2.99" in process.stdout
        assert all(line.startswith("Training: ") for line in process.stderr.splitlines())
        assert keras.saving.load_model(out / "model.keras").output_shape == (None, 10)
        assert read(out / "privacy.json") == read(out / "serving/1" / report.REPORT_PATH)
        html = (out / "report.html").read_text()
        assert html.count('src="data:image/svg') == html.count("src=") >= 3
        assert summary["warnings"] == []

    def test_the_result_and_the_next_command_come_before_the_tables(self, default_run, tmp_path):
        out, process = default_run
        order = ("Pushed: ", "of its answers are right", "Privacy: ε", "Next, ", "True class")
        places = [process.stdout.index(words) for words in order]
        assert places == sorted(places)
        command = suggested(process.stdout)
        assert command[:3] == ["predict", f"--output_dir={out}", "--data=NEW_INPUTS"]
        assert main([*command, "--data=digits", f"--predictions={tmp_path / 'answers.csv'}"]) == 0

    def test_private_files_are_for_their_owner(self, default_run):
        for name in ("pipeline", "summary.json", "report.html"):
            assert stat.S_IMODE((default_run[0] / name).stat().st_mode) & 0o077 == 0

    def test_a_finished_run_is_left_alone(self, default_run):
        out = default_run[0]

        def times():
            return {
                p: p.stat().st_mtime_ns
                for p in out.rglob("*")
                if p.is_file() and "pipeline" not in p.parts
            }

        before = times()
        assert [tfdpsc(name, output_dir=out) for name in ("run", "train", "evaluate")] == [0] * 3
        assert times() == before

    def test_verify_and_plan_import_no_tensorflow(self, default_run):
        script = (
            "import sys; from tfdpsc.launch.main import main\n"
            f"assert main(['verify', '--model_dir={default_run[0]}/serving/1']) == 0\n"
            "assert main(['plan', '--num_examples=9000', '--ensemble_size=5']) == 0\n"
            "assert not {'tensorflow', 'keras'} & sys.modules.keys()"
        )
        shown = subprocess.check_output([sys.executable, "-c", script], text=True)
        assert all(word in shown for word in ("VERIFIED", "composed", "partitioned", "δ/M"))

    @pytest.mark.parametrize(
        "path", ["saved_model.pb", "variables/variables.index", report.TEXT_PATH, "variables/new"]
    )
    def test_verify_notices_a_changed_file(self, default_run, tmp_path, capsys, path):
        copy = shutil.copytree(default_run[0] / "serving/1", tmp_path / "1")
        with (copy / path).open("ab") as file:
            file.write(b" ")
        assert tfdpsc("verify", model_dir=copy) == 3
        assert path in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("keys", "forge_checksum"),
        [
            (("selection", "threshold"), False),
            (("privacy", "l2_norm_clip"), False),
            *((("privacy", name), True) for name in ("epsilon", "ledger_epsilon", "delta")),
            *((("privacy", name), True) for name in ("noise_multiplier", "steps", "runs")),
            (("num_examples",), True),
            (("spends", 1, "event", "noise_multiplier"), True),
        ],
    )
    def test_verify_notices_a_changed_number(self, default_run, tmp_path, keys, forge_checksum):
        copy = shutil.copytree(default_run[0] / "serving/1", tmp_path / "1")
        holder = stored = read(copy / report.REPORT_PATH)
        for key in keys[:-1]:
            holder = holder[key]
        holder[keys[-1]] = type(holder[keys[-1]])(holder[keys[-1]] * 0.9)
        if forge_checksum:
            stored["checksum"] = report.checksum(stored)
        (copy / report.REPORT_PATH).write_text(json.dumps(stored))
        assert tfdpsc("verify", model_dir=copy) == 3


@pytest.mark.slow
def test_stages_carry_on_with_the_same_flags_and_a_new_target_is_free(quick, capsys):
    out = quick["output_dir"]
    assert tfdpsc("train", **quick, epsilon=2) == 0
    assert (spends(out), (out / "report.html").exists()) == (["training"], False)
    assert suggested(capsys.readouterr().out) == ["evaluate", f"--output_dir={out}"]
    assert tfdpsc("evaluate", output_dir=out, target_coverage=0.5) == 0
    assert read(out / "summary.json")["test"]["coverage"] == pytest.approx(0.5, abs=0.15)
    assert not (out / "serving").exists()
    assert suggested(capsys.readouterr().out) == ["export", f"--output_dir={out}"]
    assert tfdpsc("export", output_dir=out, min_accuracy=0.999) == 3
    shown = capsys.readouterr().out
    assert shown.startswith("Nothing was pushed. Accuracy on accepted inputs is")
    assert suggested(shown) == ["export", f"--output_dir={out}", "--min_accuracy=LOOSER"]
    assert (
        tfdpsc("export", output_dir=out, min_accuracy=0.5, target_risk=0.45, method="sctd_soft")
        == 0
    )
    assert tfdpsc("export", output_dir=out, target_coverage=1) == 0
    assert (spends(out), executions(out, "Trainer")) == (["training", "calibration"], 1)
    assert read(out / "serving/1" / report.REPORT_PATH)["selection"]["target_risk"] == 0.45
    summary = read(out / "summary.json")
    assert (summary["pushed_version"], summary["test"]["coverage"]) == (2, 1.0)
    assert summary["privacy"]["ledger_epsilon"] == summary["privacy"]["epsilon"] <= 2


@pytest.mark.slow
def test_unmet_targets_and_limits_push_nothing_and_keep_the_model(quick, capsys):
    out = quick["output_dir"]
    assert tfdpsc("run", **quick, target_risk=0.001) == 3
    assert "needs at least" in capsys.readouterr().err
    assert spends(out) == []

    noisy = support.blobs(3000, spread=0.3)
    quick["data"] = support.save_blobs(out.parent / "n.npz", x_train=noisy[0], y_train=noisy[1])
    assert tfdpsc("run", **quick, target_risk=0.1) == 3
    shown = capsys.readouterr()
    assert "The best that can is" in shown.err
    assert suggested(shown.out)[-1] == "--target_risk=LOOSER"
    assert tfdpsc("run", **quick, min_accuracy=0.9) == 3
    assert "calibration release" in capsys.readouterr().err
    assert tfdpsc("run", **quick, min_coverage=0.99, public="test") == 3
    assert "calibration release" in capsys.readouterr().err  # A random part is never public.
    assert list(out.glob("pipeline/Evaluator/blessing/*/BLESSED")) == []
    assert (out / "model.keras").exists()
    assert not (out / "serving").exists()
    assert spends(out) == ["training", "calibration"]


@pytest.mark.slow
def test_a_run_without_privacy_says_so_everywhere(quick, capsys):
    out = quick["output_dir"]
    assert tfdpsc("run", **quick, epsilon="inf", learning_rate=0.1) == 0
    assert "NOT PRIVATE" in capsys.readouterr().out
    for path in ("report.html", f"serving/1/{report.TEXT_PATH}"):
        assert "NOT PRIVATE" in (out / path).read_text()
    for path in ("summary.json", "privacy.json"):
        privacy = read(out / path)["privacy"]
        assert [privacy[k] for k in ("private", "epsilon", "ledger_epsilon")] == [False, None, None]
    assert tfdpsc("predict", output_dir=out, data=quick["data"]) == 0
    assert "NOT PRIVATE" in capsys.readouterr().err
    assert tfdpsc("verify", model_dir=out / "serving/1") == 0
    assert tfdpsc("train", **quick) == 0
    privacy = read(out / "privacy.json")["privacy"]
    assert (privacy["private"], privacy["ledger_epsilon"]) == (True, None)


@pytest.mark.slow
def test_other_scores_read_the_calibration_split_again_and_pay(quick):
    assert train_and_evaluate(**quick) == 0
    assert tfdpsc("evaluate", **quick, sctd_weighting="empirical", public_data=quick["data"]) == 2
    assert tfdpsc("tune", **quick, public_data=quick["data"]) == 2
    public = quick["output_dir"].with_name("public.npz")
    np.savez(public, x=support.blobs(200, seed=9)[0])
    flags = {"sctd_weighting": "empirical", "public_data": public, "total_epsilon": 5}
    assert tfdpsc("evaluate", **quick, **flags) == 0
    assert "--public_data" in str(read(quick["output_dir"] / "privacy.json")["public"])
    assert spends(quick["output_dir"]) == ["training", "calibration", "calibration"]
    privacy = read(quick["output_dir"] / "privacy.json")["privacy"]
    assert privacy["epsilon"] <= 3 < 4 < privacy["ledger_epsilon"]


@pytest.mark.slow
def test_a_partitioned_ensemble_trains_on_disjoint_shards(quick, monkeypatch):
    monkeypatch.setattr("tfdpsc.components.rehearsal.rehearse", lambda *_: ())  # It has rows too.
    from tfdpsc.training import loop

    shards, train = [], loop.take_steps
    monkeypatch.setattr(
        loop, "take_steps", lambda m, u, *a, **k: shards.append(u._rows) or train(m, u, *a, **k)
    )
    assert tfdpsc("train", **quick, ensemble_size=3, ensemble_mode="partitioned") == 0
    rows = np.concatenate(shards)
    assert sorted(rows) == list(range(len(rows)))
    assert min(map(len, shards)) > 500
    privacy = read(quick["output_dir"] / "privacy.json")["privacy"]
    assert (privacy["runs"], 2.99 < privacy["epsilon"] <= 3) == (1, True)


@pytest.mark.slow
def test_people_are_the_unit_from_table_to_predictions(tmp_path):
    x, y = support.blobs(4000)
    with (tmp_path / "visits.csv").open("w", newline="") as file:
        rows = ([f"p{i // 2}", *x[i, :3], ("=cmd", "no", "yes")[y[i]]] for i in range(4000))
        csv.writer(file).writerows([["patient", "a", "b", "c", "outcome"], *rows])
    out, data = tmp_path / "out", tmp_path / "visits.csv"
    flags = {"label": "outcome", "group_column": "patient", "class_weights": "yes:2"}
    assert tfdpsc("run", data=data, output_dir=out, target_risk=0.6, **flags) == 0
    stored = read(out / "privacy.json")
    assert (stored["unit"], stored["num_examples"]) == ("person", 2000)
    assert "a new row" in " ".join((out / "serving/1" / report.TEXT_PATH).read_text().split())
    people = set(
        read(out / "pipeline/ExampleGen/examples/1/Split-calibration/records.json")["groups"]
    )
    assert len(np.load(out / "pipeline/Scorer/scores/1/scores.npz")["labels"]) == len(people)
    assert read(out / "summary.json")["per_class"].keys() == {"=cmd", "no", "yes"}

    (link := tmp_path / "link.csv").symlink_to(tmp_path / "p.csv")
    assert tfdpsc("predict", data=data, output_dir=out, predictions=link) == 0
    with (tmp_path / "p.csv").open() as file:
        written = list(csv.DictReader(file))
    assert list(written[0]) == ["prediction", "label", "accepted", "score", "top_class"]
    assert np.mean([int(row["top_class"]) for row in written] == y) > 0.7
    assert {row["label"] for row in written} - {""} == {"'=cmd", "no", "yes"}


@pytest.mark.slow
def test_a_dry_run_spends_and_writes_nothing(quick, capsys):
    assert tfdpsc("run", **quick, dry_run=True) == 0
    shown = capsys.readouterr().out
    assert "σ = " in shown
    assert set(suggested(shown)) == {"run", *(f"--{k}={v}" for k, v in quick.items())}
    assert tfdpsc("run", **quick, dry_run=True, target_risk=0.001) == 3
    shown = capsys.readouterr()
    assert "Estimated training time" in shown.out
    assert "calibration records" in shown.err
    assert not quick["output_dir"].exists()


def test_plan_matches_the_reference(capsys, tmp_path):
    (tmp_path / "flags").write_text("--num_examples=60000\n--batch_size=150\n--epochs=15\n")
    assert tfdpsc("plan", flagfile=tmp_path / "flags", noise_multiplier=1.3, json=True) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["steps"], found["epsilon"]) == (6000, pytest.approx(0.724223, rel=1e-5))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *(({name: math.nan}, name) for name in ("epsilon", "delta", "noise_multiplier")),
        *(({name: math.nan}, name) for name in ("l2_norm_clip", "learning_rate", "momentum")),
        *(({name: math.nan}, name) for name in ("target_coverage", "confidence", "min_accuracy")),
        *(({name: -1}, name) for name in ("epsilon", "batch_size", "steps", "total_epsilon")),
        ({"delta": 0.01}, "1/N"),
        ({"batch_size": 2999}, "batch_size"),
        ({"epsilon": 1, "noise_multiplier": 1}, "only one"),
        ({"epsilon": "three"}, "epsilon"),
        ({"epsilonn": 3}, "epsilonn"),
        ({"method": "mcdo"}, "--dropout"),
        ({"method": "dg", "dg_reward": 9}, "dg_reward"),
        ({"class_weights": "z:2"}, "'z'"),
        ({"data": "missing.npz"}, "missing.npz"),
        ({"data": "cut.npz"}, "cut.npz"),
        ({"data": "one.npz"}, "class"),
        ({"data": "mismatch.npz"}, "599"),
        ({"model": "missing.keras"}, "missing.keras"),
        ({"output_dir": "cut.npz"}, "output folder"),
    ],
    ids=str,
)
def test_bad_input_gets_status_2_and_one_message(
    quick, flags, cause, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("cut.npz").write_bytes(quick["data"].read_bytes()[:5000])
    support.save_blobs("one.npz", y_train=np.zeros(600, int))
    support.save_blobs("mismatch.npz", y_train=np.arange(599) % 3)
    assert tfdpsc("run", **{**quick, **flags}) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert spends(quick["output_dir"]) == []
