"""A cell that training never saw moves nothing, and what `predict` refuses is rejected."""

import dataclasses
import json

import numpy as np
import pytest
import tensorflow as tf

from tests.serving import exports
from tfdpsc.data.draft import draft_schema
from tfdpsc.data.reading import read
from tfdpsc.data.schema import Column, NamedArray, Schema
from tfdpsc.data.source import InMemory, Source
from tfdpsc.errors import InputError
from tfdpsc.models.input_spec import checked
from tfdpsc.models.layers.table_encoder import TableEncoder
from tfdpsc.selection.scores import Method, softmax_response
from tfdpsc.selection.selector import Selector

ROWS = 4000
RANDOM = np.random.default_rng(0)
TABLE = {
    "drug": ["no"] * (ROWS - 2) + ["yes"] * 2,
    "ward": RANDOM.choice(["north", "south"], ROWS).tolist(),
    "town": [f"t{n}" if n % 10 == 0 else "" if n % 10 == 1 else "ely" for n in range(ROWS)],
    "age": RANDOM.uniform(20, 90, ROWS).round().tolist(),
    "dose": [0.0] * ROWS,
    "flag": (RANDOM.random(ROWS) < 0.05).astype(float).tolist(),
    "lab": np.where(RANDOM.random(ROWS) < 0.2, np.nan, RANDOM.normal(5, 1, ROWS)).tolist(),
    "y": RANDOM.choice(["a", "b"], ROWS).tolist(),
}


def rejected(schema, inputs, model="linear"):
    selector = Selector(schema, [exports.member(schema, model)])
    scores = selector.score([inputs], {"": Method(softmax_response)})[""]
    return np.isnan(scores.logits).all(axis=1).tolist()


def test_cells_that_the_noisy_counts_do_not_show_stand_at_the_average(discover):
    dataset = read(InMemory(TABLE, "y"))
    schema = discover(dataset, sigma=2.0)
    both = ("missing", "other")
    assert {column.name: column.unfilled for column in schema.columns} == {
        "drug": both,
        "ward": both,
        "town": (),
        "dose": both,
        "lab": (),
        **dict.fromkeys(("age", "flag"), ("missing",)),
    }
    assert Schema.from_json(schema.to_json()) == schema and schema.to_json()["format_version"] == 5
    inputs, encoder = schema.model_inputs(dataset.records), TableEncoder(schema)
    average = encoder(inputs).numpy().mean(axis=0)

    def shift(name, value):
        changed = inputs | {name: np.full(ROWS, value, inputs[name].dtype)}
        return np.abs(encoder(changed).numpy().mean(axis=0) - average).max()

    unseen = {"drug": ["", "new"], "ward": ["", "east"], "age": [np.nan], "dose": [np.nan, 3, -1]}
    assert max(shift(name, value) for name in unseen for value in unseen[name]) < 0.03
    assert min(shift("town", ""), shift("town", "new"), shift("lab", np.nan)) > 0.7
    assert shift("flag", 1) > 0.7


def test_an_ignored_cell_gives_the_hashed_slots_their_mean():
    column = Column("c", "c", "category", None, ("a",), 2, (0.6, 0.0), ("missing",))
    encoder = TableEncoder(Schema("table", ("a", "b"), columns=(column,)))
    np.testing.assert_allclose(encoder({"c": np.array([""], object)}), [[0, 0, 0.2, 0.2]])


def test_a_drafted_schema_rejects_the_cells_that_it_rules_out(files, discover):
    lines = [list(TABLE), *zip(*TABLE.values(), strict=True)]
    path = files.write([[str(cell).replace("nan", "") for cell in line] for line in lines])
    draft = draft_schema(Source(path, label="y"))
    assert draft["columns"]["ward"]["allow_other"] is False
    assert "allow_missing" not in draft["columns"]["lab"]
    schema = discover(files.read(path, schema=files.write(json.dumps(draft), "schema.json")))
    row = {name: values[2] for name, values in TABLE.items()}
    changes = [{}, {"lab": np.nan}, {"town": "new"}, {"age": np.nan}, {"ward": ""}, {"ward": "x"}]
    table = {name: [(row | change)[name] for change in changes] for name in row}
    inputs = schema.model_inputs(read(InMemory(table), schema).records)
    assert rejected(schema, inputs) == [False] * 3 + [True] * 3
    draft["columns"]["age"]["allow_missing"] = "no"
    with pytest.raises(InputError, match="true or false"):
        files.read(path, schema=files.write(json.dumps(draft), "schema.json"))


def test_an_empty_row_is_rejected_unless_the_run_was_stored_without_that():
    inputs = {
        "job": np.array(["", "N/A", "cook"], object),
        "age_years": np.array([np.nan, 3, np.nan], np.float32),
        "since": np.array(["", "", ""], object),
    }
    assert rejected(exports.TABLE, inputs) == [False] * 3
    assert rejected(exports.TABLE.completed(), inputs) == [True, False, False]


def test_rescaled_pixels_are_refused_as_a_file_and_rejected_row_by_row():
    pixels = exports.IMAGES.synthetic_inputs(1)[0]
    scaled = [pixels / 255, pixels / 127.5 - 1, (pixels - 120) / 60]
    sound = [pixels, pixels * 0, pixels * 0.9, np.minimum(pixels, 1)]
    assert rejected(exports.IMAGES, np.stack(scaled + sound)) == [True] * 3 + [False] * 4
    for picture in scaled:
        with pytest.raises(InputError, match="Do not divide by 255"):
            read(InMemory(picture[None]), exports.IMAGES)
    assert len(read(InMemory(np.stack(sound)), exports.IMAGES).records) == 4


@pytest.mark.parametrize(("scan", "note"), [(0.5, "a"), (256, "a"), (-1, "a"), (7, "a" * 9)])
def test_named_arrays_that_are_refused_are_rejected(scan, note):
    arrays = (NamedArray("scan", "scan", (), "uint8"), NamedArray("note", "note", (), "string", 8))
    schema = dataclasses.replace(exports.VECTORS, kind="named_arrays", arrays=arrays)
    inputs = {"scan": np.array([7, scan], np.float32), "note": np.array(["a", note], object)}
    with pytest.raises(InputError):
        read(InMemory(inputs), schema)
    faults = checked(tf.nest.map_structure(tf.constant, inputs), schema)[1]
    assert np.any(list(faults.values()), axis=0).tolist() == [False, True]
