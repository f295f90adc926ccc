"""model.keras of a built-in model loads without tfdpsc."""

import subprocess
import sys

import keras
import numpy as np
import pytest

from tests.models.checks import outputs, raw_rows
from tfdpsc.data.schema import Column, Schema
from tfdpsc.models import stored
from tfdpsc.models.build import build_network
from tfdpsc.models.layers.standardize import Standardize, standardized
from tfdpsc.models.network import Network
from tfdpsc.models.row_wise import is_row_wise
from tfdpsc.models.settings import ModelChoice

NUMBERS = (
    Column("b", "b", "number", knots=(0.0, 1.0, 2.0, 5.0)),
    Column("a", "a", "number", knots=(-2.0, 2.0), means=(0.4, 0.1)),
)
CASES = {
    "linear": Schema("image", ("a", "b"), (8, 8, 1), "float32"),
    "cnn": Schema("image", ("a", "b"), (28, 28), "float32"),
    "scatter": Schema("image", ("a", "b"), (16, 20, 3), "float32"),
    "mlp": Schema("table", ("a", "b"), columns=NUMBERS),
}
WITHOUT_TFDPSC = """
import pathlib, sys
sys.modules["tfdpsc"] = None
import keras, numpy as np
for path in pathlib.Path().glob("*.keras"):
    x = dict(np.load(path.with_suffix(".npz")))
    np.save(path.stem, keras.saving.load_model(path)(x.get("inputs", x)))
"""


@pytest.mark.slow
def test_built_in_models_load_where_tfdpsc_cannot_be_imported(tmp_path):
    expected = {}
    for name, schema in CASES.items():
        network, x = build_network(ModelChoice(name), schema), raw_rows(schema)
        if schema.kind == "table":
            x = {"a": np.float32([np.nan, -9, 0.5, np.inf]), "b": np.float32([1, 3, np.nan, 0.2])}
        network.save(tmp_path / name)
        (tmp_path / f"{name}.keras").write_bytes(stored.shareable_model(tmp_path / name))
        np.savez(tmp_path / name, **(x if isinstance(x, dict) else {"inputs": x}))
        expected[name] = outputs(network, x)
        assert is_row_wise(Network.load(tmp_path / name, shipped=True).frozen_features)
    subprocess.run([sys.executable, "-c", WITHOUT_TFDPSC], cwd=tmp_path, check=True)
    for name, logits in expected.items():
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), logits, atol=1e-4)


def test_the_bytes_do_not_tell_what_the_process_did_before(tmp_path):
    network = build_network(ModelChoice("mlp"), CASES["mlp"])
    network.save(tmp_path / "first")
    keras.ops.stack([keras.Input((1,))])
    Network.load(tmp_path / "first").save(tmp_path / "second")
    assert stored.shareable_model(tmp_path / "first") == stored.shareable_model(tmp_path / "second")


def test_a_table_with_strings_keeps_its_encoder(table, tmp_path):
    build_network(ModelChoice(), table).save(tmp_path)
    assert b"tfdpsc>TableEncoder" in stored.shareable_model(tmp_path)


@pytest.mark.parametrize("offset", [0.0, 200.0])
def test_the_stock_layer_standardizes_as_ours_did(offset):
    x = np.random.default_rng(0).random((3, 6, 6, 2), np.float32) + np.float32(offset)
    x[0] = 0
    np.testing.assert_allclose(standardized(x), Standardize()(x), atol=1e-3)
