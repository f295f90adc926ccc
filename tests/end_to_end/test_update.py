"""The gate and `update`, through the commands and Python."""

import json
import shutil
import tarfile
import weakref
import zipfile

import keras
import numpy as np
import pandas as pd
import pytest

import tfdpsc as library
from tests import support
from tests.support import all_spends as spends
from tests.support import read, tfdpsc
from tfdpsc import files
from tfdpsc.components.run import Run
from tfdpsc.data.records import load_records
from tfdpsc.errors import UnmetError
from tfdpsc.privacy import report, verification

SHORT = {"steps": 30, "num_checkpoints": 3}
SPLITS = ("train", "calibration", "test")


def visits(people, seed, first=0, flipped=0.03):
    """One row a person, for the people from number `first` on."""
    generator = np.random.default_rng(seed)
    dose = generator.normal(size=people)
    return pd.DataFrame(
        {
            "patient": [f"p{first + n}" for n in range(people)],
            "dose": dose.round(4),
            "ward": generator.choice(["east", "west"], people),
            "y": np.where((dose > 0) ^ (generator.random(people) < flipped), "yes", "no"),
        }
    )


def saved(table, path):
    table.to_csv(path, index=False)
    return path


def total(folder):
    return read(folder / "privacy.json")["privacy"]["ledger_epsilon"]


def served(folder):
    return sorted(path.name for path in (folder / "serving").glob("[0-9]*"))


def people_of(folder):
    examples = Run.load(folder).holder("calibration")
    return {person for name in SPLITS for person in examples.split(name).groups}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    data = saved(visits(3000, 0), folder / "q1.csv")
    flags = {"label": "y", "group_column": "patient", "target_risk": 0.15, **SHORT}
    assert tfdpsc("run", data=data, output_dir=folder / "out", **flags) == 0
    return folder / "out", {"data": data, **flags}


@pytest.fixture(scope="module")
def second(first, tmp_path_factory):
    """A third of the second file's people are back from the first."""
    folder = tmp_path_factory.mktemp("second")
    data = saved(visits(3000, 1, first=2000), folder / "q2.csv")
    out = shutil.copytree(first[0], folder / "out")
    assert tfdpsc("update", output_dir=out, data=data) == 0
    return out, data


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first[0], tmp_path / "out")


@pytest.mark.xdist_group("update")
class TestAnUpdate:
    def test_the_test_split_has_a_release_of_its_own_at_no_cost(self, first):
        assert sorted(spends(first[0])) == [
            "calibration",
            "schema discovery",
            "testing",
            "training",
        ]
        gate = read(first[0] / "serving/1" / report.REPORT_PATH)["gate"]
        assert total(first[0]) <= 3 and (gate["source"], gate["problems"]) == ("test", [])
        risk = 1 - read(first[0] / "summary.json")["test"]["selective_accuracy"]
        assert 0 < abs(gate["figures"]["risk"][0] - risk) < 0.1

    def test_it_pushes_the_next_version_at_the_same_total(self, first, second):
        out, summary = second[0], read(second[0] / "summary.json")
        assert served(out) == ["1", "2"] and total(out) == total(first[0])
        assert summary["comparison"]["against"] == 1 and summary["test"]["accuracy"] > 0.9
        assert summary["selection"]["target_risk"] == 0.15
        assert [(one["version"], one["kind"]) for one in summary["versions"]] == [
            (1, "run"),
            (None, "update"),
        ]
        schemas = [(out / f"serving/{n}/assets.extra/schema.json").read_bytes() for n in (1, 2)]
        assert schemas[0] == schemas[1]

    def test_returning_people_are_left_out_and_count_in_n(self, second):
        assert people_of(second[0]) == {f"p{n}" for n in range(3000, 5000)}
        assert read(second[0] / "privacy.json")["num_examples"] == 3000

    def test_files_that_it_has_had_change_nothing(self, first, second, tmp_path):
        out = shutil.copytree(second[0], tmp_path / "out")
        before = [files.hash_tree(out / "serving"), (out / "ledger.json").read_bytes()]
        assert tfdpsc("update", output_dir=out, data=second[1]) == 0
        assert tfdpsc("update", output_dir=out, data=first[1]["data"]) == 0
        assert tfdpsc("run", output_dir=out, **first[1]) == 0
        assert [files.hash_tree(out / "serving"), (out / "ledger.json").read_bytes()] == before
        assert read(out / "summary.json")["pushed_version"] == 2

    def test_a_version_verifies_alone_with_its_whole_chain(self, second, tmp_path):
        stored = verification.verify(shutil.copytree(second[0] / "serving/2", tmp_path / "2"))

        def problems(**changes):
            return " ".join(verification.contradictions(stored | changes))

        later = [spend for spend in stored["spends"] if spend["part"]["low"] >= 4]
        assert "started from" in problems(spends=later)
        assert "started from" in problems(spends=later, history=stored["history"][1:])
        history = json.loads(json.dumps(stored["history"]))
        history[0]["privacy"]["noise_multiplier"] *= 2
        assert "do not match" in problems(history=history)

    def test_assess_compares_two_versions(self, second, tmp_path, capsys):
        data = saved(visits(600, 5, first=9000), tmp_path / "new.csv")
        flags = {"output_dir": second[0], "data": data, "report_by": "ward", "against": 1}
        capsys.readouterr()
        assert tfdpsc("assess", **flags, json=True) == 0
        now = json.loads(capsys.readouterr().out)
        assert tfdpsc("assess", **flags, version=1, json=True) == 0
        before, paired = json.loads(capsys.readouterr().out), now["comparison"]
        difference, low, high = paired["overall"]["coverage"]
        assert difference == pytest.approx(now["test"]["coverage"] - before["test"]["coverage"])
        assert low < difference < high and before["comparison"]["overall"]["changed"] == 0
        assert [*paired["per_class"], *paired["subgroups"]["ward"]] == ["no", "yes", "east", "west"]

    def test_bad_files_are_refused_before_the_spend(self, out, tmp_path, capsys):
        before, new = spends(out), visits(1500, 2, first=5000)
        for table, cause in [(new.drop(columns="dose"), "dose"), (new.assign(y="x"), "No label")]:
            assert tfdpsc("update", output_dir=out, data=saved(table, tmp_path / "new.csv")) == 2
            assert cause in capsys.readouterr().err
        assert tfdpsc("update", output_dir=out, data=tmp_path / "new.csv", model="mlp") == 2
        assert "Leave --model out" in capsys.readouterr().err and spends(out) == before

    def test_earlier_files_leave_memory_before_the_training(self, out, tmp_path, monkeypatch):
        loaded, held = {}, []

        def load(folder):
            loaded[folder] = weakref.ref(records := load_records(folder))
            return records

        def stop(run):
            held.extend(f for f in loaded if "ExampleGen" in f.parts and loaded[f]() is not None)
            raise KeyboardInterrupt

        monkeypatch.setattr("tfdpsc.components.artifacts.load_records", load)
        monkeypatch.setattr("tfdpsc.components.rehearsal.rehearse", lambda *_: ())
        monkeypatch.setattr("tfdpsc.components.checks.reserve", stop)
        data = saved(visits(1500, 2, first=5000), tmp_path / "new.csv")
        assert tfdpsc("update", output_dir=out, data=data) == 130
        assert loaded and not held

    def test_its_weights_are_not_public(self, first, tmp_path, capsys):
        with zipfile.ZipFile(path := first[0] / "model.keras") as archive:
            carried = json.loads(archive.read("spends.json"))
        assert [spend["purpose"] for spend in carried] == ["schema discovery", "training"]
        copy = shutil.copy(path, tmp_path / "copy.keras")
        flags = {**first[1], "model": copy, "weights": "public", "output_dir": tmp_path / "new"}
        assert tfdpsc("run", **flags) == 2 and "tfdpsc update" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.xdist_group("update")
class TestLaterFiles:
    def test_a_dry_run_names_what_is_new_and_leaves_nobody_out(self, out, tmp_path, capsys):
        table = visits(1500, 3, first=5000)
        table.loc[:99, "y"], table.loc[100:399, "ward"] = "maybe", "north"
        before, data = spends(out), saved(table, tmp_path / "new.csv")
        assert tfdpsc("update", output_dir=out, data=data, dry_run=True) == 0
        shown = capsys.readouterr().err
        assert "'maybe' (100 rows)" in shown and "'north' (300 rows)" in shown
        assert spends(out) == before and served(out) == ["1"]
        data = saved(visits(1500, 4, first=5000), data)
        assert tfdpsc("update", output_dir=out, data=data, target_coverage=0.8) == 0
        assert len(people_of(out)) == 1500

    def test_a_poor_batch_is_stopped_and_the_next_starts_from_the_served(self, out, tmp_path):
        before, poor = total(out), saved(visits(2000, 3, 5000, flipped=0.5), tmp_path / "poor.csv")
        assert tfdpsc("update", output_dir=out, data=poor) == 3 and served(out) == ["1"]
        again = saved(pd.read_csv(poor)[::-1].assign(y="yes"), tmp_path / "mended.csv")
        assert tfdpsc("update", output_dir=out, data=again) == 3
        good = saved(visits(3000, 4, first=6000), tmp_path / "good.csv")
        assert tfdpsc("update", output_dir=out, data=good) == 0
        assert len(people_of(out)) == 2000 and total(out) == before
        assert len(verification.verify(out / "serving/2")["history"]) == 2

    def test_new_thresholds_are_free_each_time(self, out, tmp_path):
        before, weights = total(out), (out / "model.keras").read_bytes()
        for n in (1, 2):
            data = saved(visits(1500, n, first=2000 + 1000 * n), tmp_path / "new.csv")
            assert tfdpsc("update", output_dir=out, calibration_data=data) == 0
        assert served(out) == ["1", "2", "3"] and len(people_of(out)) == 1000
        assert (total(out), (out / "model.keras").read_bytes()) == (before, weights)
        assert verification.verify(out / "serving/3")["history"][-1]["kind"] == "thresholds"

    @pytest.mark.parametrize("flag", ["epsilon", "sctd_k"])
    def test_new_thresholds_take_no_other_noise_or_scores(self, out, tmp_path, capsys, flag):
        before, data = spends(out), saved(visits(1500, 1, first=3000), tmp_path / "new.csv")
        assert tfdpsc("update", output_dir=out, calibration_data=data, **{flag: 2}) == 2
        assert f"--{flag} would have no effect" in capsys.readouterr().err and spends(out) == before

    def test_a_served_model_that_cannot_be_loaded_costs_nothing(self, first, out, tmp_path, capsys):
        before, data = spends(out), saved(visits(3000, 9), tmp_path / "new.csv")
        next(out.glob("pipeline/Trainer/model/*/checkpoints/weights-*")).write_bytes(b"")
        assert tfdpsc("run", output_dir=out, **first[1] | {"data": data, "total_epsilon": 9}) == 2
        assert "cannot be loaded" in capsys.readouterr().err and spends(out) == before

    def test_a_calibration_file_may_repeat_no_earlier_cohort(self, first, second, tmp_path, capsys):
        out = shutil.copytree(second[0], tmp_path / "out")
        data = saved(visits(1500, 7), tmp_path / "old_people.csv")
        assert tfdpsc("export", output_dir=out, calibration_data=data) == 2
        assert "repeats the training data" in capsys.readouterr().err

    def test_paid_records_come_back_in_no_other_form(self, first, second, tmp_path, capsys):
        out, old = shutil.copytree(second[0], tmp_path / "out"), pd.read_csv(first[1]["data"])
        before, renamed = spends(out), old.assign(patient="x" + old["patient"])
        for table in (renamed, renamed.assign(ward="north")):
            assert tfdpsc("update", output_dir=out, data=saved(table, tmp_path / "new.csv")) == 2
            assert "repeat ones that have paid" in capsys.readouterr().err
        flags = {"calibration_data": first[1]["data"], "public": "calibration"}
        assert tfdpsc("export", output_dir=out, **flags) == 2
        assert "repeats protected records" in capsys.readouterr().err and spends(out) == before

    def test_a_cohort_is_never_public_and_may_take_less(self, out, tmp_path):
        before, data = total(out), saved(visits(3000, 3, first=2000), tmp_path / "new.csv")
        assert tfdpsc("update", output_dir=out, calibration_data=data, public="calibration") == 0
        assert spends(out).count("calibration") == 2
        data = saved(visits(4000, 4, first=6000), data)
        assert tfdpsc("update", output_dir=out, data=data, epsilon=2, target_risk=0.3) == 0
        assert verification.verify(out / "serving/3")["privacy"]["epsilon"] == before

    def test_a_copy_cannot_pay_for_what_the_original_has(self, out, tmp_path, capsys):
        assert tfdpsc("export", output_dir=out, ledger=tmp_path / "grant.json") == 0
        copy, data = shutil.copytree(out, tmp_path / "copy"), tmp_path / "new.csv"
        assert tfdpsc("update", output_dir=out, data=saved(visits(4000, 3, 5000), data)) == 0
        for command in ("update", "evaluate"):
            assert tfdpsc(command, output_dir=copy, calibration_data=data) == 2
            assert "cannot tell who has paid" in capsys.readouterr().err

    def test_the_referred_cases_are_no_fair_sample(self, out, tmp_path, capsys):
        assert tfdpsc("export", output_dir=out, target_coverage=0.7) == 0
        table, before = visits(4000, 8, first=5000), spends(out)
        is_answered = library.load(out).predict(table).accepted
        for rows, command in [(is_answered, "export"), (~is_answered, "update")]:
            data = saved(table[rows], tmp_path / "picked.csv")
            assert tfdpsc(command, output_dir=out, calibration_data=data) == 2
            assert "random sample" in capsys.readouterr().err and spends(out) == before

    @pytest.mark.parametrize("step", ["_task", "_finished"])
    def test_a_kill_resumes_for_free(self, out, tmp_path, monkeypatch, step):
        before, data = total(out), saved(visits(2000, 3, first=5000), tmp_path / "new.csv")

        def killed(*arguments):
            raise SystemExit

        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr("tfdpsc.components.checks.is_about_to_spend", lambda run: False)
            patch.setattr(f"tfdpsc.components.update.Updater.{step}", killed)
            tfdpsc("update", output_dir=out, data=data)
        assert served(out) == ["1"] and "head count" in spends(out)
        assert tfdpsc("update", output_dir=out, data=data) == 0
        assert (spends(out).count("head count"), spends(out).count("training")) == (1, 2)
        assert total(out) == before and len(people_of(out)) == 2000

    def test_a_folder_that_has_lost_a_cohort_is_refused(self, second, tmp_path, capsys):
        out = shutil.copytree(second[0], tmp_path / "out")
        shutil.rmtree(out / "serving/2")
        for charge in out.glob("pipeline/CohortGen/examples/*/charged.*"):
            charge.unlink()
        assert tfdpsc("update", output_dir=out, data=second[1]) == 2
        assert "cannot tell who has paid" in capsys.readouterr().err

    def test_a_second_run_keeps_the_numbers_and_is_compared(self, first, out, tmp_path, capsys):
        table = visits(3000, 9, flipped=0.0)
        table.loc[table["dose"] > 1.3, "y"] = "alarm"
        flags = {**first[1], "data": saved(table, tmp_path / "new.csv"), "total_epsilon": 9}
        assert tfdpsc("run", output_dir=out, **flags) == 0
        assert read(out / "summary.json")["classes"] == ["no", "yes", "alarm"]
        del flags["target_risk"]
        assert tfdpsc("run", output_dir=out, **flags | {"steps": 3, "learning_rate": 1e-3}) == 3
        assert "clearly worse than version 2" in capsys.readouterr().err
        # The served version cannot read these records, so the two are held to their own figures.
        weak = table.assign(dose=table["dose"] + np.random.default_rng(0).normal(size=len(table)))
        saved(weak.drop(columns="ward"), flags["data"])
        assert tfdpsc("run", output_dir=out, **flags) == 3 and served(out) == ["1", "2"]
        assert "clearly worse than version 2 was" in capsys.readouterr().err

    def test_a_version_that_is_served_since_changes_the_verdict(self, first, out, tmp_path, capsys):
        data, aside = saved(visits(3000, 9, flipped=0.2), tmp_path / "weak.csv"), tmp_path / "1"
        flags = {k: v for k, v in first[1].items() if k != "target_risk"}
        (out / "serving/1").rename(aside)
        assert tfdpsc("train", output_dir=out, **flags | {"data": data, "total_epsilon": 9}) == 0
        assert tfdpsc("evaluate", output_dir=out) == 0
        aside.rename(out / "serving/1")
        before = spends(out), support.executions(out, "Evaluator")
        assert tfdpsc("export", output_dir=out) == 3 and served(out) == ["1"]
        assert "clearly worse than version 1 was" in capsys.readouterr().err
        assert (spends(out), support.executions(out, "Evaluator")) == before

    def test_a_test_file_that_names_no_people_is_never_released(self, first, tmp_path, capsys):
        test = saved(visits(1500, 3, 5000).drop(columns="patient"), tmp_path / "t.csv")
        out = tmp_path / "out"
        assert tfdpsc("train", output_dir=out, **first[1]) == 0
        assert tfdpsc("evaluate", output_dir=out, test_data=test) == 2
        assert "belong to one person" in capsys.readouterr().err
        assert tfdpsc("evaluate", output_dir=out, test_data=test, group_column="none") == 0
        assert "testing" not in spends(out) and support.executions(out, "TestRelease") == 0
        assert read(out / "privacy.json")["gate"]["source"] == "calibration"
        assert read(out / "summary.json")["test"]["count"] == 1500

    def test_a_contradicted_certificate_is_stopped_whenever_it_is_chosen(self, first, tmp_path):
        test, out = saved(visits(1500, 3, 5000, flipped=0.25), tmp_path / "t.csv"), tmp_path / "o"
        flags = {k: v for k, v in first[1].items() if k != "target_risk"}
        assert tfdpsc("run", output_dir=out, test_data=test, **flags) == 0
        ledger = (out / "ledger.json").read_bytes()
        for target in ("target_risk", "target_class_risk"):
            assert tfdpsc("export", output_dir=out, **{target: 0.15}) == 3
            assert "contradicts a certificate" in read(out / "summary.json")["unmet"][0]
        assert served(out) == ["1"] and (out / "ledger.json").read_bytes() == ledger
        verification.verify(out / "serving/1")


@pytest.mark.slow
def test_a_useless_model_is_kept_and_pushed_only_on_demand(tmp_path, capsys):
    data, out = saved(visits(2000, 0, flipped=0.5), tmp_path / "noise.csv"), tmp_path / "out"
    assert tfdpsc("run", data=data, label="y", group_column="patient", output_dir=out, **SHORT) == 3
    assert "--push_anyway" in capsys.readouterr().err and not (out / "serving").exists()
    with pytest.raises(UnmetError, match=r"constant answer.*push_anyway"):
        library.load(out).export(tmp_path / "elsewhere")
    before = spends(out)
    assert tfdpsc("export", output_dir=out, push_anyway=True) == 0 and spends(out) == before
    assert verification.verify(out / "serving/1")["gate"]["pushed_anyway"]
    assert "pushed it anyway" in " ".join(
        (out / "serving/1" / report.TEXT_PATH).read_text().split()
    )
    assert tfdpsc("export", output_dir=out, target_coverage=0.5) == 3


@pytest.mark.slow
def test_a_model_may_not_lose_a_served_class(tmp_path):
    def fit(rows, classes):
        model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(len(classes))])
        options = {"output_dir": tmp_path, "total_epsilon": 9, "classes": classes, **SHORT}
        return library.fit(model, x[rows], names[rows], **options)

    x, y = support.blobs(4000)
    names = np.array(list("abc"))[y]
    fit(slice(3000), list("abc")).calibrate(x[3000:], names[3000:]).export(tmp_path / "serving")
    before = spends(tmp_path)
    with pytest.raises(library.InputError, match="has the class 'a'"):
        fit(y > 0, list("bc"))
    assert spends(tmp_path) == before


@pytest.mark.slow
def test_rows_that_identify_nobody_must_be_declared_new(tmp_path, capsys):
    def file(seed):
        table = visits(3000, seed).drop(columns="patient")
        return saved(table.assign(dose=table["dose"].round(1)), tmp_path / f"{seed}.csv")

    out = tmp_path / "out"
    assert tfdpsc("run", data=file(0), label="y", group_column="none", output_dir=out, **SHORT) == 0
    before = spends(out)
    assert tfdpsc("update", data=file(1), output_dir=out) == 2
    assert "--group_column=none" in capsys.readouterr().err and spends(out) == before
    assert tfdpsc("update", data=file(1), output_dir=out, group_column="none") == 0
    assert spends(out).count("training") == 2


@pytest.mark.slow
def test_such_rows_need_no_declaration_if_they_name_their_people(tmp_path, capsys):
    def file(seed, first):
        table = visits(3000, seed, first)
        return saved(table.assign(dose=table["dose"].round(1)), tmp_path / f"{seed}.csv")

    flags = {"label": "y", "drop_columns": "patient", **SHORT}
    assert tfdpsc("run", data=file(0, 0), output_dir=tmp_path / "out", **flags) == 0
    assert tfdpsc("update", data=file(1, 2990), output_dir=tmp_path / "out") == 2
    assert "10 of these records name a person" in capsys.readouterr().err
    assert tfdpsc("update", data=file(1, 3000), output_dir=tmp_path / "out", dry_run=True) == 0


@pytest.mark.slow
def test_python_updates_its_own_model_from_a_file_with_rows_appended(tmp_path):
    x, y = support.blobs(5000)
    model = keras.Sequential(
        [keras.Input((6,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(3)]
    )
    classifier = library.fit(model, x[:1500], y[:1500], output_dir=tmp_path / "out", **SHORT)
    before = classifier.calibrate(x[1500:2000], y[1500:2000]).privacy.ledger_epsilon
    with pytest.raises(library.InputError, match="not public"):
        library.fit(classifier.model, x, y, weights="public")
    assert classifier.update(x, y, dry_run=True).privacy.ledger_epsilon <= before
    assert classifier.update(x, y).privacy.ledger_epsilon == before
    examples = Run.load(tmp_path / "out").examples
    kept = np.concatenate([examples.split(name).x for name in SPLITS])
    assert sorted(kept[:, 0]) == sorted(x[2000:, 0])
    assert classifier.evaluate(*support.blobs(500, seed=3))["accuracy"] > 0.8
    verification.verify(classifier.export(tmp_path / "serving"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["class_risks", "text"])
def test_an_earlier_releases_folder_is_updated_at_the_same_total(tmp_path, monkeypatch, name):
    with tarfile.open(support.ROOT / "tests/compatibility/frozen/c88985b.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    monkeypatch.chdir(tmp_path)
    out, old = tmp_path / name, pd.read_csv("notes.csv" if name == "text" else "stays.csv")
    before, column = (
        total(out),
        "note" if name == "text" else old.select_dtypes("number").columns[-1],
    )
    new = old.assign(**{column: old[column] + (" again" if name == "text" else 0.25)})
    new = new.apply(np.random.default_rng(0).permutation)
    data = saved(pd.concat([old, new]).drop(columns="patient", errors="ignore"), tmp_path / "n.csv")
    flags = {"push_anyway": True, "target_coverage": 0.8, "group_column": "none"}
    assert tfdpsc("update", output_dir=out, data=data, **flags) == 0
    examples = Run.load(out).examples
    assert sum(len(examples.split(split)) for split in SPLITS) == len(new)
    assert total(out) <= before and len(verification.verify(out)["history"]) == 2
