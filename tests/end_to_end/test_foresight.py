"""What can be foreseen is said, with its cure, before anything is spent."""

import runpy

import keras
import numpy as np
import pandas as pd
import pytest

import tfdpsc as package
from tests.support import ROOT, spends, tfdpsc
from tfdpsc.components import rehearsal


class GoesOn(KeyboardInterrupt):
    """The run got past its foresight."""


@pytest.fixture(autouse=True)
def stopped_at_the_rehearsal(monkeypatch):
    def stop(*arguments):
        raise GoesOn

    monkeypatch.setattr(rehearsal, "rehearse", stop)


@pytest.fixture
def foresee(tmp_path, capsys):
    """Runs up to the rehearsal. Gives the status, 130 if it went on, and all that was said."""

    def run(table, **flags):
        table.to_csv(tmp_path / "table.csv", index=False)
        flags = {"data": tmp_path / "table.csv", "label": "y", "insecure_seed": 0, **flags}
        status = tfdpsc("run", output_dir=tmp_path / "out", **flags)
        assert not spends(tmp_path / "out")
        return status, capsys.readouterr().err

    return run


def table(**counts):
    generator, y = np.random.default_rng(0), np.repeat(list(counts), list(counts.values()))
    ward = generator.choice(["a", "b"], len(y))
    return pd.DataFrame({"age": generator.normal(60, 9, len(y)).round(), "ward": ward, "y": y})


def test_a_second_class_too_rare_to_find_asks_for_the_classes(foresee):
    status, said = foresee(table(well=960, sick=40), epsilon=1)
    assert status == 2 and "--classes" in said and "sick (" in said
    assert foresee(table(well=960, sick=40), epsilon=1, classes="well,sick")[0] == 130


def test_a_third_class_too_rare_to_find_is_a_warning_that_strict_stops_at(foresee):
    rows = table(well=2000, sick=2000, dead=25)
    status, said = foresee(rows)
    assert status == 130 and "warning: A class may be left out" in said and "dead (" in said
    status, said = foresee(rows, strict=True)
    assert status == 3 and "--classes" in said


def test_a_person_counts_once_for_a_class(foresee):
    rows = table(well=2000, sick=400).assign(person=np.r_[:2000, np.arange(400) % 5 + 2000])
    status, said = foresee(rows, group_column="person")
    assert status == 2 and "training people" in said


@pytest.mark.parametrize(
    ("flags", "status", "cure"),
    [
        ({"epsilon": 0.1}, 130, "too small for its ε"),
        ({"epsilon": 0.01}, 2, "Raise --epsilon"),
        ({"epsilon": 1}, 130, "Declare them with --schema"),
        ({"calibration_fraction": 0.04}, 130, "coverage may miss its target"),
        ({"target_risk": 0.2}, 130, "almost no errors"),
    ],
)
def test_a_small_table(flags, status, cure, foresee):
    found, said = foresee(table(well=200, sick=200), classes="well,sick", **flags)
    assert found == status and cure in said


def test_columns_that_teach_nothing(foresee):
    rows = table(well=2000, sick=2000)
    useless = {"name": [f"p{n}" for n in rows.index], "site": "here"}
    status, said = foresee(rows.assign(id=rows.index, **useless))
    [warning] = [line for line in said.splitlines() if line.startswith("warning")]
    assert status == 130 and "--drop_columns" in warning and "age" not in warning
    assert all(f"{name} " in warning for name in ("id", "name", "site"))
    status, said = foresee(rows[["y"]].assign(**useless))
    assert status == 2 and "Nothing can be learned" in said


@pytest.mark.slow
def test_text_that_discovery_may_miss_asks_to_be_declared(foresee):
    rows = table(well=150, sick=150).assign(note=[f"it is not yet day {n}" for n in range(300)])
    status, said = foresee(rows, epsilon=1, classes="well,sick")
    assert status == 130 and "teach nothing: note. Name such columns in --text_columns" in said
    status, said = foresee(rows, epsilon=1, classes="well,sick", text_columns="note")
    assert status == 130 and "note" not in said


def test_python_refuses_what_holds_nothing_to_learn():
    with pytest.raises(package.InputError, match="all the inputs are equal"):
        package.fit(None, np.ones((900, 2)), np.arange(900) % 2)
    with pytest.raises(package.InputError, match="fewer than two classes"):
        x = np.arange(900.0)[:, None]  # The only record of class 1 is held out.
        package.fit(
            None, x, x[:, 0] == 1, calibration_fraction=0.9, insecure_seed=0, classes=[False, True]
        )


@pytest.mark.slow
def test_a_width_that_can_match_only_by_luck(caplog):
    rows = table(well=2000, sick=2000)[["ward", "y"]]
    for inputs, is_warned in (([], False), ([keras.Input((4,))], True)):
        with pytest.raises(GoesOn):
            package.fit(keras.Sequential([*inputs, keras.layers.Dense(2)]), rows, "y")
        assert ("only by luck" in caplog.text) == is_warned


@pytest.mark.slow
def test_the_demo_and_the_table_guide_get_no_warning(tmp_path, capsys, monkeypatch):
    patients = runpy.run_path(str(ROOT / "examples/make_patients.py"))["patients"]
    patients(0).to_csv(tmp_path / "patients.csv", index=False)
    flags = {"data": tmp_path / "patients.csv", "label": "readmitted", "drop_columns": "id,sex"}
    assert tfdpsc("run", output_dir=tmp_path / "digits", strict=True) == 130
    monkeypatch.setattr(rehearsal, "rehearse", lambda *arguments: ())
    flags |= {"epsilon": 2, "target_class_risk": 0.15, "strict": True, "dry_run": True}
    assert tfdpsc("run", output_dir=tmp_path / "out", **flags) == 0
    shown = capsys.readouterr().out
    assert "Classes: no, yes\nInputs: number age, pressure, earlier_stays; category ward\n" in shown
    assert "% of the budget" in shown


def test_a_mistyped_report_column_is_refused_before_the_spend(foresee):
    status, said = foresee(table(well=2000, sick=2000), report_by="wrad")
    assert status == 2 and "no column 'wrad'" in said


def test_yes_no_and_unknown_is_no_column_of_numbers(foresee):
    rows = table(well=2000, sick=2000).assign(loan=np.resize(["yes", "no"] * 9 + ["unknown"], 4000))
    assert "not a number" not in foresee(rows)[1]


def test_one_stray_value_does_not_stop_a_certificate(foresee):
    rows = table(well=10_000, sick=10_000, wel=4)
    rows.loc[:3, "ward"] = "x"
    assert foresee(rows, target_class_risk=0.2, certify_by="ward")[0] == 130


def test_blanks_that_give_the_label_are_named(foresee):
    rows = table(left=800, stayed=1200)
    rows["fee"] = (rows.index % 50 + 20).where(rows["y"] == "left")
    rows["sometimes"] = (rows.index % 50).where(rows.index % 3 > 0)
    said = foresee(rows)[1]
    assert "blanks of 'fee' alone give the label" in said and "'sometimes'" not in said
    assert "blanks" not in foresee(rows, drop_columns="fee")[1]


def test_escape_codes_reach_no_terminal_from_a_command_or_from_python(foresee, caplog):
    rows = table(**{"well": 2000, "sick": 2000, "\x1b[2Jdead": 25})
    said = foresee(rows)[1]
    with pytest.raises(package.UnmetError) as raised:
        package.fit(None, rows, "y", strict=True, groups="none")
    with pytest.raises(GoesOn):
        package.fit(None, rows, "y", groups="none")
    for text in (said, str(raised.value), caplog.messages[-1]):
        assert r"\x1b[2Jdead" in text and "\x1b" not in text


def test_a_frame_takes_the_cures_that_a_file_does(caplog):
    rows = table(a=500, b=500).assign(ticks=["1,2", "1,4", "3", "4", "2,3"] * 200)
    with pytest.raises(package.InputError, match="`category_columns`"):
        package.fit(None, rows, "y", groups="none")
    with pytest.raises(GoesOn), caplog.at_level("INFO", "tfdpsc"):
        package.fit(
            None, rows, "y", groups="none", category_columns=["ticks"], drop_columns=["ward"]
        )
    assert "Inputs: number age; category ticks\n" in caplog.text
