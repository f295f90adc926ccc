"""Encoders on a machine with no network: from a folder, or from what the hub's cache holds."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.pretrained import samples
from tests.pretrained.samples import COMMIT
from tests.support import read, tfdpsc
from tfdpsc.errors import InputError
from tfdpsc.models import hub, pretrained
from tfdpsc.models.settings import ModelChoice
from tfdpsc.serving.predictions import LocalSession

constants = pytest.importorskip("huggingface_hub.constants", reason="needs the hub extra")

TINY = Path(__file__).with_name("tiny")
SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "_looked_up", hub._looked_up.__wrapped__)


def cached(family, tmp_path):
    """Puts a tiny model in the cache as hf://a/b, with no list of its files."""
    (tmp_path / "models--a--b/refs").mkdir(parents=True)
    (tmp_path / "models--a--b/refs/main").write_text(COMMIT)
    return shutil.copytree(TINY / family, tmp_path / "models--a--b/snapshots" / COMMIT)


def encoder_of(name):
    return pretrained.text_encoder(hub.snapshot_of(str(name)))


@pytest.mark.parametrize(
    "lost", [*([file] for file in SENTENCE_FILES), [*SENTENCE_FILES, "1_Pooling"]], ids=str
)
def test_an_incomplete_cache_is_refused(lost, tmp_path):
    folder = cached("bert", tmp_path)
    for name in lost:
        (folder / name).rename(tmp_path / name)
    with pytest.raises(InputError, match=r"has no \S+json, without which.*hf download"):
        encoder_of("hf://a/b")


def test_a_whole_cache_is_used(tmp_path):
    cached("bert", tmp_path)
    encoder = encoder_of("hf://a/b")
    assert (encoder.pooling, encoder.tokenizer.most_tokens) == ("cls", 38)


def test_cached_shards_are_read_without_asking_the_hub_again(tmp_path, monkeypatch):
    cached("unusual", tmp_path)
    snapshot = hub.snapshot_of("hf://a/b")
    monkeypatch.setattr(hub, "_download", lambda *_: pytest.fail("It asked the hub."))
    assert pretrained.HubWeights(snapshot).keys


@pytest.mark.parametrize("proof", ["list", "notes"])
def test_a_model_may_lack_files_if_the_cache_knows_that(proof, tmp_path):
    home = (folder := cached("distilbert", tmp_path)).parents[1]
    if proof == "list":
        (home / "trees").mkdir()
        listed = {path.name: {"size": 1, "blob_id": COMMIT} for path in folder.iterdir()}
        content = json.dumps({"format_version": 1, "files": listed})
        (home / "trees" / f"{COMMIT}.json").write_text(content)
    else:
        (home / ".no_exist" / COMMIT).mkdir(parents=True)
        (home / ".no_exist" / COMMIT / "modules.json").touch()
    assert encoder_of("hf://a/b").pooling == "mean"


@pytest.mark.parametrize("lost", SENTENCE_FILES[:2])
def test_a_folder_that_was_copied_in_part_is_refused(lost, tmp_path):
    folder = shutil.copytree(TINY / "bert", tmp_path / "copy", ignore=lambda *_: [lost])
    with pytest.raises(InputError, match=f"has no {lost}, without which"):
        encoder_of(folder)


def test_a_folder_needs_a_word_on_its_weights():
    with pytest.raises(InputError, match=r"--weights=public if they were not\.$"):
        ModelChoice(str(TINY / "bert")).fingerprint()


def test_a_folder_goes_by_the_files_that_make_the_model(tmp_path):
    def fingerprint(folder):
        return ModelChoice(str(folder), "public").fingerprint()

    copy = shutil.copytree(TINY / "bert", tmp_path / "copy")
    (copy / "README.md").write_text("Downloaded today.")
    seen = [fingerprint(copy)]
    assert seen == [fingerprint(TINY / "bert")]
    for name in ("1_Pooling/config.json", "model.safetensors"):
        (copy / name).write_bytes((copy / name).read_bytes() + b" ")
        seen.append(fingerprint(copy))
    assert len(set(seen)) == 3


def test_the_stored_flags_of_a_folder_that_is_gone_are_accepted(tmp_path):
    ModelChoice(str(tmp_path / "gone"), "public", unfreeze=1)
    (tmp_path / "m.keras").touch()
    with pytest.raises(InputError, match="applies to a backbone only"):
        ModelChoice(str(tmp_path / "m.keras"), "public", unfreeze=1).fingerprint()


@pytest.mark.slow
@pytest.mark.unchecked
def test_a_folder_trains_on_any_script_and_its_path_is_never_shared(tmp_path):
    folder = shutil.copytree(TINY / "xlm-roberta", tmp_path / "ward_seven")
    digest, out, texts = hub.digest_of(str(folder)), tmp_path / "out", samples.SCRIPTS[4:6]
    with (tmp_path / "notes.csv").open("w", newline="") as file:
        rows = ((f"{texts[n % 2]}{n}", "ab"[n % 2]) for n in range(1500))
        csv.writer(file).writerows([("note", "label"), *rows])
    flags = {"data": tmp_path / "notes.csv", "label": "label", "text_columns": "note"}
    assert tfdpsc("train", **flags, model=folder, weights="public", epsilon=8, output_dir=out) == 0
    shutil.rmtree(folder)
    assert tfdpsc("export", output_dir=out) == 0
    assert read(out / "summary.json")["test"]["accuracy"] > 0.9
    notes = {"note": np.array([f"{text}7" for text in texts], object)}
    served = LocalSession(out / "serving/1").run("serving_default", notes)
    assert served["probabilities"].argmax(1).tolist() == [0, 1]
    assert f"a local encoder at revision {digest}" in (out / "privacy.json").read_text()
    shared = [out / "privacy.json", *filter(Path.is_file, (out / "serving").rglob("*"))]
    with zipfile.ZipFile(out / "model.keras") as archive:
        contents = [*map(Path.read_bytes, shared), *map(archive.read, archive.namelist())]
    assert not any(b"ward_seven" in content for content in contents)
