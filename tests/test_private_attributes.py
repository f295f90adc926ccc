"""Each private name of another library is reached from one file, so an upgrade is met there."""

import ast
import collections
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
KERAS_INTERNALS = "tfdpsc/models/keras_internals.py"
INTERNALS = (KERAS_INTERNALS, "tfdpsc/models/tf_internals.py", "tfdpsc/models/graph.py")
PRIVATE_MODULES = ("keras.src", "tf_keras.src", "tensorflow.python")
# Without an underscore, but in no public API either.
UNDOCUMENTED = {"inference_fn", "call_flat"}
NAMED_TUPLE_API = {"_replace", "_asdict", "_fields", "_make"}
# The private names of other libraries, and where each may be used.
ELSEWHERE = {
    # tensorflow-privacy: its optimizer applies only gradients that it takes to be private.
    "_was_dp_gradients_called": {"tfdpsc/training/optimizer.py"},
    # dp-accounting
    "_compute_rdp_repeat_and_select": {"tfdpsc/privacy/accounting.py"},
    "_gamma_truncated_negative_binomial": {"tfdpsc/privacy/accounting.py"},
    # openpyxl and pandas
    "_get_source": {"tfdpsc/data/readers/spreadsheets.py"},
    "_lbllist": {"tfdpsc/data/readers/typed_tables.py"},
    "_nobs": {"tfdpsc/data/readers/typed_tables.py"},
    # tensorflow-datasets
    "_is_gcs_disabled": {"tfdpsc/data/readers/features.py"},
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_API


def private_names(source):
    """The private attributes that a file uses but does not define, and the private modules."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    attributes, imported = set(), set()
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
                own.add(name)
            case ast.Attribute(value=ast.Name(id=module), attr="src" | "python" as name):
                imported.add(f"{'tensorflow' if module == 'tf' else module}.{name}")
            case ast.Attribute(attr=name):
                attributes.add(name)
            case ast.Call(
                func=ast.Name(id="getattr" | "setattr" | "hasattr"),
                args=[_, ast.Constant(value=str(name)), *_],
            ):
                attributes.add(name)
            case ast.Import():
                imported.update(alias.name for alias in node.names)
            case ast.ImportFrom():
                imported.update(f"{node.module}.{alias.name}" for alias in node.names)
    return {name for name in attributes - own if is_private(name) or name in UNDOCUMENTED} | {
        name
        for name in imported
        if name.startswith(PRIVATE_MODULES) or any(map(is_private, name.split(".")))
    }


@pytest.fixture(scope="module")
def sources():
    folders = ("tfdpsc", "components", "launch")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return {path.relative_to(ROOT).as_posix(): path.read_text() for path in paths}


def test_each_private_name_has_one_home(sources):
    users = collections.defaultdict(set)
    for path, source in sources.items():
        for name in private_names(source):
            users[name].add(path)
    assert "_flatten_layers" in users
    strays = {
        name: paths
        for name, paths in users.items()
        if not paths <= ELSEWHERE.get(name, set())
        and not (len(paths) == 1 and min(paths) in INTERNALS)
    }
    assert not strays


def patches_a_layer(source):
    """Whether a file assigns to a `call`, or writes an attribute behind its object's back."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case (
                ast.Attribute(attr="call" | "inner_loop", ctx=ast.Store())
                | ast.Subscript(value=ast.Call(func=ast.Name(id="vars")), ctx=ast.Store())
                | ast.Call(
                    func=ast.Name(id="setattr") | ast.Attribute(attr="__setattr__"),
                    args=[_, ast.Constant(value="call" | "inner_loop"), _],
                )
            ):
                return True
    return False


def test_layers_are_patched_in_one_file(sources):
    patching = [path for path, source in sources.items() if patches_a_layer(source)]
    assert patching == [KERAS_INTERNALS]


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("self._model._layers", {"_layers"}),
        ("getattr(x, '_keras_mask', None)", {"_keras_mask"}),
        ("from keras.src import ops", {"keras.src.ops"}),
        ("import tensorflow.python.ops", {"tensorflow.python.ops"}),
        ("keras.src.ops.numpy", {"keras.src"}),
        ("from library import _helper", {"library._helper"}),
        ("self._mine = other._mine.__name__", set()),
    ],
)
def test_every_way_of_reaching_in_is_seen(source, found):
    assert private_names(source) == found
