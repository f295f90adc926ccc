"""PrivateTrainer in the real TFX, which `.ci/tfx` installs. The tests share one output folder."""

import importlib.util
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.support import ROOT, read, spends, tfdpsc
from tfdpsc import InputError, files

if importlib.util.find_spec("tfx") is None:
    pytest.skip("`make test-tfx` runs these", allow_module_level=True)

from ml_metadata import metadata_store
from tfx import v1 as tfx

from tfdpsc.tfx import PrivateTrainer

EXAMPLE = runpy.run_path(str(ROOT / "examples/tfx_pipeline.py"))
MADE_UP = runpy.run_path(str(ROOT / "examples/make_patients.py"))["patients"]


def patients(month):
    """The step's own process is not seeded, so the outcome is made easy to learn."""
    table = MADE_UP(month)[:8000]
    return table.assign(readmitted=np.where(table["age"] > 56, "yes", "no"))


def reaches_tfx(text, work, capfd):
    """Whether what the owner's log says is also in the metadata, an artifact or the step's log."""
    assert text in (work / "vault/tfx.log").read_text()
    stored = [work / "mlmd.db", *filter(Path.is_file, (work / "root").rglob("*"))]
    return text in str(capfd.readouterr()) or any(text.encode() in p.read_bytes() for p in stored)


def metadata(work):
    return tfx.orchestration.metadata.sqlite_metadata_connection_config(str(work / "mlmd.db"))


def run(work, *components):
    pipeline = tfx.dsl.Pipeline(
        "patients",
        str(work / "root"),
        metadata(work),
        list(components),
        beam_pipeline_args=["--runner=FnApiRunner"],
    )
    tfx.orchestration.LocalDagRunner().run(pipeline)


def newest(work, kind):
    artifacts = metadata_store.MetadataStore(metadata(work)).get_artifacts_by_type(kind)
    return max(artifacts, key=lambda artifact: artifact.id)


def pushed(work):
    return sorted((work / "serving").iterdir())


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """The folder in which the guide's pipeline has run once."""
    folder = tmp_path_factory.mktemp("tfx")
    patients(0).to_csv(folder / "span-1.csv", index=False)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/tfx.md").read_text(), re.S)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(code, {})
    return folder


def test_the_stock_pusher_ships_the_export_and_tfx_holds_nothing_else(work):
    export = files.hash_tree(work / "vault/serving/1")
    assert files.hash_tree(pushed(work)[0]) == export
    assert tfdpsc("verify", model_dir=pushed(work)[0]) == 0
    model, blessing = (Path(newest(work, kind).uri) for kind in ("Model", "ModelBlessing"))
    assert [files.hash_tree(path) for path in model.iterdir()] == [export]
    assert not any(blessing.iterdir())
    assert (work / "vault/tfx.log").stat().st_mode & 0o077 == 0


def test_a_rerun_is_free_and_the_bulk_inferrer_answers_as_the_export_does(work):
    ledger, rows = (work / "vault/ledger.json").read_bytes(), patients(5)[:60].dropna()
    (work / "inputs").mkdir()
    rows.drop(columns="readmitted").to_csv(work / "inputs/rows.csv", index=False)
    trainer = PrivateTrainer(work / "span-1.csv", label="readmitted", output_dir=work / "vault")
    inputs = tfx.components.CsvExampleGen(input_base=str(work / "inputs"))
    columns = [
        tfx.proto.PredictOutputCol(output_key=name, output_column=name)
        for name in ("label", "accepted", "score")
    ]
    spec = tfx.proto.OutputColumnsSpec(predict_output={"output_columns": columns})
    inferrer = tfx.components.BulkInferrer(
        examples=inputs.outputs["examples"],
        model=trainer.outputs["model"],
        model_blessing=trainer.outputs["blessing"],
        model_spec=tfx.proto.ModelSpec(model_signature_name=["bulk"]),
        output_example_spec=tfx.proto.OutputExampleSpec(output_columns_spec=[spec]),
    )
    run(work, trainer, inputs, inferrer)
    assert (work / "vault/ledger.json").read_bytes() == ledger
    assert newest(work, "Model").custom_properties["version"].int_value == 1

    paths = [str(path) for path in Path(newest(work, "Examples").uri).glob("Split-*/*.gz")]
    answered = list(tf.data.TFRecordDataset(paths, "GZIP").as_numpy_iterator())
    served = tf.saved_model.load(str(pushed(work)[0])).signatures["examples"](tf.constant(answered))
    features = [tf.train.Example.FromString(row).features.feature for row in answered]
    assert len(features) == len(rows) and np.any(served["accepted"])
    assert [row["label"].bytes_list.value[0] for row in features] == list(served["label"].numpy())


def test_a_failed_step_spends_nothing_and_keeps_its_message_from_tfx(work, capfd):
    ledger = (work / "vault/ledger.json").read_bytes()
    patients(1).assign(readmitted="unsure").to_csv(work / "bad.csv", index=False)
    with pytest.raises(RuntimeError, match=r"tfx\.log") as failure:
        EXAMPLE["main"](work / "bad.csv", work)
    assert "No label" not in str(failure.value) and not reaches_tfx("No label", work, capfd)
    assert (work / "vault/ledger.json").read_bytes() == ledger


def test_a_later_span_is_an_update_within_the_same_epsilon(work, capfd):
    table = patients(1)
    table.loc[:3, "readmitted"] = "Quillfeather"  # A warning quotes it.
    table.to_csv(work / "span-2.csv", index=False)
    EXAMPLE["main"](work / "span-2.csv", work)
    assert not reaches_tfx("Quillfeather", work, capfd)
    report = read(pushed(work)[-1] / "assets.extra/privacy.json")
    assert [version["kind"] for version in report["history"]] == ["run", "update"]
    assert report["privacy"]["epsilon"] <= 3 and spends(work / "vault").count("training") == 2
    assert newest(work, "Model").custom_properties["version"].int_value == 2


def test_a_model_that_the_gate_stops_is_not_pushed(tmp_path):
    table = patients(1)
    table["readmitted"] = np.random.default_rng(0).choice(["yes", "no"], len(table))
    table.to_csv(tmp_path / "noise.csv", index=False)
    options = {"label": "readmitted", "insecure_seed": 0, "steps": 20}
    trainer = PrivateTrainer(tmp_path / "noise.csv", output_dir=tmp_path, **options)
    pusher = tfx.components.Pusher(
        model=trainer.outputs["model"],
        model_blessing=trainer.outputs["blessing"],
        push_destination=tfx.proto.PushDestination(
            filesystem={"base_directory": str(tmp_path / "pushed")}
        ),
    )
    run(tmp_path, trainer, pusher)
    assert read(tmp_path / "summary.json")["gate"]["problems"]
    assert newest(tmp_path, "ModelBlessing").custom_properties["blessed"].int_value == 0
    assert not (tmp_path / "pushed").exists()
    assert not any(Path(newest(tmp_path, "Model").uri).iterdir())


def test_the_output_of_other_components_is_refused(tmp_path):
    examples = tfx.components.CsvExampleGen(input_base=str(tmp_path)).outputs["examples"]
    for given in ({"data": examples}, {"examples": examples}, {"data": "a", "schema": examples}):
        with pytest.raises(InputError, match="move thousands"):
            PrivateTrainer(**given, output_dir=tmp_path)
    (tmp_path / "7/Split-train").mkdir(parents=True)
    with pytest.raises(InputError, match="move thousands"):
        run(tmp_path, PrivateTrainer(tmp_path / "7", output_dir=tmp_path))


@pytest.mark.parametrize("place", ["root/vault", "missing"])
def test_a_folder_that_may_not_last_is_refused(tmp_path, place):
    (tmp_path / "root/vault").mkdir(parents=True)
    ledger = {"output_dir": tmp_path, "ledger": tmp_path / place / "ledger.json"}
    for given in ({"output_dir": tmp_path / place}, ledger):
        with pytest.raises(InputError, match="spend ε again"):
            run(tmp_path, PrivateTrainer("digits", **given))


def test_the_example_compiles_for_kubeflow(tmp_path):
    span = tfx.dsl.experimental.RuntimeParameter(name="span", ptype=str)
    assert PrivateTrainer(span, output_dir=tmp_path).exec_properties["data"] is span
    EXAMPLE["main"]("span-1.csv", tmp_path, kubeflow="tfdpsc:test")
    assert "tfdpsc.tfx.Executor" in (tmp_path / "pipeline.json").read_text()


def test_tfdpsc_itself_does_not_import_tfx():
    code = "import sys, tfdpsc; tfdpsc.fit; sys.exit('tfx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
