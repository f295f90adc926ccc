"""A launch script's pipeline has the commands' cache, ledger, checks and report."""

import dataclasses
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tfdpsc as package
from tests.components.scripts import Gate, evaluated, pusher, scores, trained
from tests.support import ROOT, blobs, executions, read, spends, tfdpsc
from tfdpsc import InputError, UnmetError
from tfdpsc.components import Artifact, Channel, Component, ModelBlessing, Pipeline

PAID = ["training", "training", "calibration"]


@pytest.fixture(scope="module")
def first(blobs_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline") / "out"
    Pipeline(components=[evaluated(trained(blobs_file)).evaluator], output_dir=folder).run()
    return folder


@pytest.fixture
def out(first, tmp_path):
    """A folder that holds the script's ensemble, evaluated and not pushed."""
    return shutil.copytree(first, tmp_path / "out")


@pytest.fixture
def run(blobs_file):
    return evaluated(trained(blobs_file))


def launch(folder, *components, **allowance):
    return Pipeline(components=components, output_dir=folder, **allowance).run()


def caveats(report):
    return [line for line in read(report)["not_covered"] if "owner's own check" in line]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Count(Component):
    OUTPUTS = {"count": Artifact}  # noqa: RUF012

    scores: Channel
    decision: Channel

    def run(self, job):
        outcomes = job.get(self.decision).apply(job.get(self.scores))
        (job.folders["count"] / "rows.txt").write_text(str(len(outcomes.labels)))
        return {"count": {"accepted": outcomes.accepted.sum()}}


@pytest.mark.slow
def test_the_commands_find_a_pipelines_work_in_their_cache(out, blobs_file):
    flags = {"steps": 20, "num_checkpoints": 2, "ensemble_size": 2}
    assert tfdpsc("evaluate", output_dir=out) == 0
    assert tfdpsc("train", data=blobs_file, output_dir=out, **flags) == 0
    assert spends(out) == PAID and executions(out, "Trainer") == 2
    assert package.load(out).predict(blobs(50)[0]).accepted.any()


def test_a_block_binds_every_way_to_push(out, run, capsys):
    with pytest.raises(UnmetError, match=r"Gate blocks the push: Too dim\."):
        launch(out, pusher(run, Gate(looks_at=run.decision, problems=["Too dim."])))
    assert tfdpsc("export", output_dir=out) == 3 and "Too dim." in capsys.readouterr().err
    with pytest.raises(UnmetError, match="Too dim"):
        package.load(out).export(out / "elsewhere")
    assert tfdpsc("export", output_dir=out, target_coverage=0.5) == 3
    assert "has not seen this decision rule" in capsys.readouterr().err
    assert not (out / "serving").exists() and not (out / "elsewhere").exists()
    assert spends(out) == PAID
    assert read(out / "pipeline/latest.json")["format_version"] == 2


@pytest.mark.slow
def test_the_report_names_a_gate_that_read_private_data(out, run):
    count = Count(scores=scores(run, "train"), decision=run.decision)
    released = (run.budget, run.models[0], run.decision, run.blessing)
    private = (run.examples, scores(run, "test"), run.evaluation, count.outputs["count"])
    for source in (*released, *private):
        with pytest.raises(UnmetError):
            launch(out, pusher(run, Gate(looks_at=source, problems=["No."])))
        assert len(caveats(out / "privacy.json")) == (source in private), source


@pytest.mark.slow
def test_a_component_is_cached_until_its_settings_or_its_code_change(out, run):
    count = Count(scores=scores(run, "train"), decision=run.decision)
    for _ in range(2):
        launch(out, run.evaluator, count)
    assert executions(out, "OwnCount") == 1
    rows = int((out / "pipeline/OwnCount/count/1/rows.txt").read_text())
    assert 0.55 * 3000 < rows < 0.75 * 3000 and caveats(out / "privacy.json") == []

    def verdict(**members):
        kind = type("Edited", (Gate,), members)
        with pytest.raises(UnmetError) as blocked:
            launch(out, pusher(run, kind(looks_at=run.decision, problems=[members["WORD"]])))
        return re.search(r"push: (\w+)", str(blocked.value))[1]

    assert [verdict(WORD=word) for word in ("one", "two")] == ["one", "two"]
    assert verdict(WORD="", run=lambda self, job: {"blessing": {"problems": ["old"]}}) == "old"
    assert verdict(WORD="", run=lambda self, job: {"blessing": {"problems": ["new"]}}) == "new"


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda job, run: None, "an empty list to bless"),
        (lambda job, run: {"blessing": {"blessed": True}}, "an empty list to bless"),
        (lambda job, run: {"blessing": {"problems": [], "gap": np.nan}}, "JSON"),
        (lambda job, run: job.get(run.examples), "only its own inputs"),
    ],
)
def test_a_faulty_gate_has_not_blessed(out, run, act, message):
    faulty = type("Faulty", (Gate,), {"run": lambda self, job: act(job, run)})
    with pytest.raises(InputError, match=message):
        launch(out, pusher(run, faulty(looks_at=run.decision)))
    assert not (out / "serving").exists()


def test_no_command_trains_on_the_digits_where_a_script_broke_off(out, capsys):
    for name in ("model.keras", "pipeline/latest.json"):
        (out / name).unlink()
    assert tfdpsc("evaluate", output_dir=out) == 2 and spends(out) == PAID
    assert "Repeat the command that made it" in capsys.readouterr().err


def test_a_gate_on_the_data_alone_blocks_before_any_spend(tmp_path, run):
    class Enough(Component):
        OUTPUTS = {"blessing": ModelBlessing}  # noqa: RUF012

        def __init__(self, examples):
            self.examples = examples

        def run(self, job):
            rows = len(job.get(self.examples).split("train"))
            return {"blessing": {"problems": ["Too few."] if rows < 5000 else []}}

    with pytest.raises(UnmetError, match=r"Too few\. This run spent nothing"):
        launch(tmp_path, pusher(run, Enough(run.examples)))
    assert spends(tmp_path) == []


def test_the_checks_and_the_limit_come_before_the_spend(tmp_path, blobs_file, run):
    with pytest.raises(UnmetError, match="past its total"):
        launch(tmp_path, pusher(run), total_epsilon=2)
    with pytest.raises(UnmetError, match=r"Certifying .* Raise `target_risk`"):
        launch(tmp_path, pusher(evaluated(trained(blobs_file), target_risk=1e-4)))
    assert spends(tmp_path) == []


def test_a_model_of_little_use_is_warned_of(out, blobs_file, caplog):
    summary = launch(out, evaluated(trained(blobs_file), target_coverage=0.001).evaluator)
    assert summary["warnings"] and len(caplog.messages) >= len(summary["warnings"])
    assert summary["warnings"][0][:30] in caplog.text


def test_a_model_that_is_copied_in_is_charged_again_there(first, tmp_path, run, blobs_file):
    shutil.copytree(first / "pipeline", tmp_path / "out/pipeline")
    with pytest.raises(UnmetError, match="past its total"):
        launch(tmp_path / "out", run.evaluator, ledger=tmp_path / "small.json", total_epsilon=2)
    with pytest.raises(UnmetError, match="past its total of 3"):
        launch(tmp_path / "out", evaluated(trained(blobs_file, rates=[None, 0.01])).evaluator)
    launch(tmp_path / "out", run.evaluator, ledger=tmp_path / "ledger.json")
    assert spends(tmp_path) == PAID and executions(tmp_path / "out", "Trainer") == 2
    assert read(tmp_path / "out/privacy.json")["spends"] == read(first / "privacy.json")["spends"]


@pytest.mark.slow
def test_a_member_that_is_trained_again_is_counted(out, blobs_file):
    run = evaluated(trained(blobs_file, rates=[None, 0.01]))
    privacy = launch(out, pusher(run, Gate(looks_at=run.evaluation)), total_epsilon=5)["privacy"]
    assert spends(out) == [*PAID, "training", "calibration"]
    assert privacy["epsilon"] <= 3 < privacy["ledger_epsilon"]
    stored = read(out / "pipeline/Trainer/executions/3.json")["outputs"]["model"]["properties"]
    assert stored["recipe"]["learning_rate"] == 0.01
    assert "owner's own check" in " ".join(
        (out / "serving/1/assets.extra/privacy.txt").read_text().split()
    )
    assert tfdpsc("verify", model_dir=out) == 0


@pytest.mark.slow
def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs/guides/components.md").read_text(), {"__name__": __name__}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), names)
    assert names["summary"]["pushed_version"] == 1 and caveats("out/privacy.json") == []
    assert spends("out") == ["training"] * 3 + ["calibration"]
    assert all(f"`{name}`" in page for name in package.components.__all__)


@pytest.mark.slow
def test_the_example_script(tmp_path, blobs_file):
    out = tmp_path / "out"

    def script(most_gap):
        flags = [f"--output_dir={out}", f"--data={blobs_file}", f"--most_gap={most_gap}"]
        command = [sys.executable, ROOT / "examples/launch_ensemble.py", "--members=2", *flags]
        return subprocess.run(command, capture_output=True, text=True)

    blocked = script(0)
    assert blocked.returncode == 3 and "EvenCoverage blocks the push" in blocked.stderr
    assert not (out / "serving").exists() and executions(out, "Rehearsal") == 1
    ledger = (out / "ledger.json").read_bytes()
    assert spends(out) == PAID

    assert "Pushed version 1" in script(0.5).stdout
    assert (out / "ledger.json").read_bytes() == ledger and executions(out, "Trainer") == 2
    report = out / "serving/1/assets.extra/privacy.json"
    assert read(report)["privacy"]["runs"] == 2 and read(report)["privacy"]["epsilon"] <= 8
    assert "EvenCoverage" in caveats(report)[0]
    assert tfdpsc("verify", model_dir=out) == 0
    assert tfdpsc("assess", output_dir=out, data=blobs_file) == 0
    assert tfdpsc("predict", output_dir=out, data=blobs_file) == 0
