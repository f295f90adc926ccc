"""Looking at a finished model is free, and a grant holds."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tfdpsc as package
from tests.support import blobs, read, spends, tfdpsc, train_and_evaluate
from tfdpsc import files
from tfdpsc.components.run import Run
from tfdpsc.components.settings import Settings
from tfdpsc.privacy.budget import largest_next_epsilon, split_budget, within_grant
from tfdpsc.privacy.events import Gaussian, Part, Pure, Spend
from tfdpsc.privacy.ledger import Account, Entry, Ledger, LedgerState, Terms
from tfdpsc.privacy.settings import PrivacySettings
from tfdpsc.training.optimizer import PrivateOptimizer

pytestmark = [pytest.mark.unchecked, pytest.mark.xdist_group("spending")]
SHORT = {"steps": 8, "num_checkpoints": 2}
READING = {"label": "y", "drop_columns": "id", "classes": "0,1,2"}


def write_table(path, rows=1500, seed=0):
    x, y = blobs(rows, seed)
    pd.DataFrame({"id": range(rows), "a": x[:, 0], "b": x[:, 1], "y": y}).to_csv(path, index=False)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    write_table(folder / "t.csv")
    flags = {"data": folder / "t.csv", "output_dir": folder / "out", **READING, **SHORT}
    assert train_and_evaluate(**flags) == 0
    return folder


@pytest.fixture
def finished(original, tmp_path, monkeypatch):
    """A copy of a finished run in `out`, whose data file has since gained a line."""
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    flags = Path("out/pipeline/latest.json")
    moved = json.loads(flags.read_text().replace(str(original), str(tmp_path)))
    files.write_json(flags, moved, crc=True)
    with Path("t.csv").open("a") as file:
        file.write("\n")
    return read("out/ledger.json")["entries"]


@pytest.mark.slow
def test_new_targets_and_test_data_need_no_training_file_and_cost_nothing(finished):
    same = {"data": "t.csv", "epsilon": 3, "delta": 1e-5, "steps": 8}
    assert tfdpsc("evaluate", output_dir="out", target_coverage=0.6, **same) == 0
    Path("t.csv").unlink()
    write_table("new.csv", 77, seed=1)
    assert tfdpsc("evaluate", output_dir="out", test_data="new.csv") == 0
    Path("new.csv").unlink()
    assert tfdpsc("export", output_dir="out") == 0
    summary = read("out/summary.json")
    assert sum(figures["count"] for figures in summary["per_class"].values()) == 77
    assert (summary["selection"]["target_coverage"], summary["pushed_version"]) == (0.6, 1)
    assert read("out/ledger.json")["entries"] == finished


def test_run_with_other_test_data_trains_nothing(original, finished):
    write_table("new.csv", 77, seed=1)
    flags = {"data": original / "t.csv", "test_data": "new.csv", **READING, **SHORT}
    assert train_and_evaluate(output_dir="out", **flags) == 0
    assert tfdpsc("train", output_dir="out", **flags) == 0
    assert read("out/ledger.json")["entries"] == finished


@pytest.mark.parametrize("command", ["evaluate", "export"])
@pytest.mark.parametrize(
    "flag", [{"learning_rate": 0.5}, {"data": "other.csv"}, {"drop_columns": "a"}], ids=str
)
def test_looking_never_trains_whatever_the_limit(finished, capsys, command, flag):
    shutil.copy("t.csv", "other.csv")
    assert tfdpsc(command, output_dir="out", total_epsilon=99, **flag) == 3
    assert f"another --{next(iter(flag))}, and `{command}` never trains" in capsys.readouterr().err
    assert tfdpsc(command, output_dir="new", data="t.csv", **READING, **SHORT) == 2
    assert read("out/ledger.json")["entries"] == finished and not Path("new").exists()


def test_a_changed_file_is_named_before_it_is_paid_for(finished, caplog, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("tfdpsc.components.budget_splitter.discover_schema", stop)
    assert (
        tfdpsc("train", output_dir="out", data="t.csv", **READING, **SHORT, total_epsilon=5) == 130
    )
    assert "the data has changed" in caplog.text
    assert tfdpsc("evaluate", output_dir="out", target_coverage=0.5) == 0
    assert read("out/ledger.json")["entries"] == finished


@pytest.mark.slow
def test_calibration_in_python_is_stored(finished):
    threshold = package.load("out").calibrate(target_coverage=0.3).threshold
    assert package.load("out").threshold == threshold
    assert read("out/privacy.json")["selection"]["threshold"] == threshold
    write_table("more.csv", 400, seed=2)
    with pytest.raises(package.UnmetError):
        package.load("out").calibrate(target_risk=0.001)
    assert package.load("out").threshold == threshold
    package.load("out").calibrate(pd.read_csv("more.csv"), "y")
    assert len(read("out/privacy.json")["other_spends"]) == 1


def test_reading_a_folder_writes_nothing(finished):
    def times():
        return {path: path.stat().st_ctime_ns for path in Path("out").rglob("*")}

    before = times()
    assert package.load("out").privacy.epsilon <= 3
    assert tfdpsc("budget", output_dir="out") == tfdpsc("verify", model_dir="out") == 0
    assert times() == before


def test_a_failure_that_released_nothing_costs_nothing(quick, monkeypatch):
    def crash(*_):
        if spends(quick["output_dir"]):
            raise KeyboardInterrupt

    monkeypatch.setattr(PrivateOptimizer, "step", crash)
    assert tfdpsc("train", **quick) == 130
    assert spends(quick["output_dir"]) == []


def test_leaving_out_the_data_spends_no_real_budget(finished, capsys):
    assert tfdpsc("run", output_dir="out") == 2
    assert tfdpsc("run", output_dir="new", ledger="grant.json", total_epsilon=3) == 2
    assert capsys.readouterr().err.count("--data is missing") == 2
    assert not Path("grant.json").exists()


def spend_from(folder, ledger, total=None, noise=4.0, start=True):
    with Run(
        Path(folder), Settings.of({"ledger": str(ledger), "total_epsilon": total})
    ).locked() as runner:
        entry = Entry(
            folder, Spend("training", Gaussian(noise), Part(folder)), str(Path(folder).resolve())
        )
        runner.account.reserve([entry], Terms(1e-5))
        if start:
            runner.account.begin(folder, entry.spend.event).meter.advance(0, 1)


def test_a_deleted_ledger_is_not_made_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spend_from("a", "grant.json", 1.2)
    Path("grant.json").rename("moved.json")
    for folder, total in (("a", None), ("b", None), ("b", 1.2)):
        with pytest.raises(package.InputError, match="is gone"):
            spend_from(folder, "grant.json", total)
    with pytest.raises(package.InputError, match="is gone"):
        spend_from("a", "other.json")
    spend_from("a", "moved.json", start=False)
    shutil.copy(".grant.json.copy", "grant.json")
    with pytest.raises(package.UnmetError, match="past its total"):
        spend_from("b", "grant.json")


def test_a_relative_ledger_from_elsewhere_starts_no_new_one(tmp_path, monkeypatch, caplog):
    for name in ("home", "away"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "home")
    with caplog.at_level(logging.WARNING):
        spend_from("../runs/a", "grant.json", 1.2)
    assert "is a new ledger" in caplog.text
    monkeypatch.chdir(tmp_path / "away")
    for folder in ("../runs/a", "../runs/b"):
        with pytest.raises(package.InputError, match="home/grant"):
            spend_from(folder, "grant.json")
    assert not list(Path().iterdir())


def test_a_reservation_goes_with_its_folder(tmp_path, capsys):
    ledger, folder = tmp_path / "grant.json", tmp_path / "killed"
    entry = Entry("run", Spend("training", Gaussian(4.0), Part("run")), str(folder))
    Account(folder, ledger, 1.2).reserve([entry], Terms(1e-5))
    with pytest.raises(package.UnmetError):
        spend_from(str(tmp_path / "next"), ledger)
    shutil.rmtree(folder)
    assert tfdpsc("budget", ledger=ledger, json=True) == 0
    assert json.loads(capsys.readouterr().out)["spent"] == 0
    spend_from(str(tmp_path / "next"), ledger)


@pytest.mark.parametrize(("earlier", "later"), [("pld", "rdp"), ("rdp", "pld")])
@pytest.mark.slow
def test_the_epsilon_that_budget_names_fits_under_another_accountant(tmp_path, earlier, later):
    ledger, first = tmp_path / "grant.json", Gaussian(4.0) if earlier == "pld" else Pure(0.9)
    spent = Entry("a", Spend("training", first, Part("a")), started=True)
    Account(tmp_path / "a", ledger, 1.0 if earlier == "pld" else 3).reserve(
        [spent], Terms(1e-5, earlier)
    )
    state = Ledger(ledger).read()
    named = largest_next_epsilon(state)
    settings = PrivacySettings(named, delta=1e-5, accountant=later, steps=5)
    budget = within_grant(lambda s: split_budget(s, 2000), settings, state)
    assert 0.7 * named < budget.epsilon <= named
    entry = Entry("b", budget.spend("calibration", budget.calibration, Part("b")))
    Account(tmp_path / "b", ledger).reserve([entry], Terms(1e-5, later))


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_random_walk_never_passes_the_grant_and_free_commands_never_raise_it(
    seed, tmp_path, monkeypatch
):
    """A kill stops every write from the nth on, so that nothing is tidied up."""
    monkeypatch.chdir(tmp_path)
    random, limit, writes_left = np.random.default_rng(seed), 4.0, [np.inf]
    write_table("t.csv")
    write_table("new.csv", 100, seed=1)
    atomic_write, ever = files.atomic_write, {}

    def mortal(*arguments):
        writes_left[0] -= 1
        if writes_left[0] < 0:
            raise Killed
        return atomic_write(*arguments)

    def command(name, may_die=True, **flags):
        writes_left[0] = random.integers(45) if may_die and random.random() < 0.35 else np.inf
        try:
            return tfdpsc(name, **flags)
        except Killed:
            return None
        finally:
            writes_left[0] = np.inf

    def spent():
        """Counts every entry that has ever started, whatever became of the ledger."""
        path = Path("grant.json")
        entries = Ledger(path).read().entries if path.exists() else {}
        ever.update({key: entry for key, entry in entries.items() if entry.started})
        return LedgerState(ever, 1e-5).epsilon

    monkeypatch.setattr(files, "atomic_write", mortal)
    training = {"data": "t.csv", "ledger": "grant.json", "total_epsilon": limit, **READING, **SHORT}
    assert command("run", False, output_dir="a", epsilon=2, **training) == 0
    free_commands = 0
    for _ in range(22):
        out, before, kind = str(random.choice(["a", "b"])), spent(), random.random()
        is_calibrated = Path(out, "report.html").exists()
        if kind < 0.3:
            command("run", output_dir=out, epsilon=random.choice([1.5, 2]), **training)
        elif kind < 0.7 and is_calibrated:
            name, flags = [
                ("export", {"target_coverage": round(random.uniform(0.3, 1), 2)}),
                ("evaluate", {"test_data": "new.csv"}),
                ("export", {"target_risk": 0.45}),
                ("predict", {"data": "new.csv", "predictions": "p.csv"}),
                ("budget", {}),
            ][random.integers(5)]
            command(name, output_dir=out, **flags)
            free_commands += 1
            assert spent() == before
        elif kind < 0.8:
            with Path("t.csv").open("a") as file:
                file.write("\n")
        elif kind < 0.87:
            shutil.rmtree("b", ignore_errors=True)
        elif Path("grant.json").exists():
            Path("grant.json").rename("gone.json")
            assert command("run", False, output_dir=out, epsilon=1, **training) == 2
            Path("gone.json").rename("grant.json")
        assert spent() <= limit
    assert free_commands >= 3 and len(ever) > 3
