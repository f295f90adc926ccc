import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfdpsc.data import cells
from tfdpsc.data.schema import Column, Schema, columns_named
from tfdpsc.models.input_spec import graph_on_inputs, symbolic_inputs
from tfdpsc.models.layers.table_encoder import TableEncoder


def encode(values, **column):
    schema = Schema("table", ("a", "b"), columns=(Column("c", "c", **column),))
    return TableEncoder(schema)({"c": tf.constant(values)}).numpy()


def test_numbers_become_bounded_ramps():
    found = encode([0, 5, 10, 60, np.inf, -3e38, np.nan], type="number", knots=(0, 10, 110))
    expected = [[-1, 0, 0], [-0.5, 0, 0], [0, 0, 0], [0, 0.5, 0], [0, 1, 0], [-1, 0, 0], [0, 0, 1]]
    np.testing.assert_allclose(found, expected)


def test_means_centre_the_features_and_a_missing_number_sits_at_the_centre():
    found = encode([0, 10, np.nan], type="number", knots=(0, 10), means=(0.2, 0.1))
    np.testing.assert_allclose(found, [[-0.5, -0.1], [2, -0.1], [0, 0.9]], rtol=1e-6)
    found = encode(["a", "", "z"], type="category", categories=("a",), means=(0.75, 0.25))
    np.testing.assert_allclose(found, [[0.25, -0.25, 0], [-0.75, 0.75, 0], [-0.75, -0.25, 1]])


def test_columns_are_encoded_together_as_each_is_alone():
    kinds = [
        {"type": "category", "categories": ("a", "b"), "buckets": 3, "means": (0.5, 0.2, 0.1)},
        {"type": "number", "knots": (0.0, 1.0, 3.0)},
        {"type": "category", "categories": ("b", "other")},
        {"type": "date", "knots": (0.0, 20000.0)},
        {"type": "number", "knots": (5.0, 6.0), "means": (0.3, 0.0)},
        {"type": "category", "categories": (), "buckets": 3},
    ]
    columns = tuple(Column(f"c{i}", f"c{i}", **kind) for i, kind in enumerate(kinds))
    schema = Schema("table", ("a", "b"), columns=columns)
    inputs = schema.synthetic_inputs(12)
    alone = [encode(values, **kind) for values, kind in zip(inputs.values(), kinds, strict=True)]
    np.testing.assert_array_equal(TableEncoder(schema)(inputs), np.hstack(alone))
    assert TableEncoder(schema)(schema.synthetic_inputs(0)).shape == (0, np.hstack(alone).shape[1])


def test_more_columns_add_no_operations_but_their_inputs():
    def operations(count):
        kinds = [{"type": "number", "knots": (0, 1)}, {"type": "category", "categories": ("a",)}]
        columns = tuple(Column(f"c{i}", f"c{i}", **kinds[i % 2]) for i in range(count))
        specs = {column.name: tf.TensorSpec([None], column.dtype) for column in columns}
        call = tf.function(
            TableEncoder(Schema("table", ("a", "b"), columns=columns)).call, autograph=False
        )
        return len(call.get_concrete_function(specs).graph.get_operations())

    assert operations(40) - operations(4) == 36


def test_a_shared_graph_takes_a_block_for_each_dtype_and_is_traced_once():
    kinds = [{"type": "number", "knots": (0, 1)}, {"type": "category", "categories": ("a",)}]
    columns = tuple(Column(f"c{i}", f"c{i}", **kinds[i % 2]) for i in range(12))
    schema, graphs = Schema("table", ("a", "b"), columns=columns), []

    def features(inputs):
        graphs.append(tf.compat.v1.get_default_graph())
        return TableEncoder(schema)(inputs)

    shared = graph_on_inputs(features, schema)
    for rows in (3, 0, 1):
        inputs = schema.synthetic_inputs(rows)
        np.testing.assert_array_equal(shared(inputs), TableEncoder(schema)(inputs))
    assert [len(graph.inputs) for graph in graphs] == [2]


def test_categories_match_whatever_their_case_spaces_and_accents():
    values = [
        "são paulo",
        " SÃO\u00a0 Paulo\t",
        "Sa\u0303o Paulo",
        "2.0",
        "",
        " N/A",
        "Bern",
        b"\xff",
    ]
    found = encode(values, type="category", categories=("São Paulo", "2"))
    np.testing.assert_array_equal(found, np.eye(4)[[0, 0, 0, 1, 2, 2, 3, 3]])


def test_unknown_categories_spread_over_the_buckets():
    found = encode([f"v{i}" for i in range(99)] + ["V0"], type="category", categories=(), buckets=4)
    assert (found.sum(axis=1) == 1).all()
    assert (found.sum(axis=0) > 0).tolist() == [False, True, True, True, True]
    np.testing.assert_array_equal(found[0], found[-1])


def test_dates_agree_with_python_and_bad_ones_are_missing():
    dates = [cells.date_of(day) for day in range(-30000, 30000, 37)]
    dates += ["2024-02-29T12:00:00Z", "2023-02-29", "2024-13-01", "2024-01-01 25:00", "1/2/24", ""]
    found = encode(dates, type="date", knots=(-32768, 32768))
    days = np.where(found[:, 1] == 1, np.nan, found[:, 0] * 65536 - 32768)
    np.testing.assert_allclose(days, [cells.day_of(date) for date in dates], atol=0.02)


@pytest.mark.filterwarnings("error::UserWarning")
def test_any_column_name_survives_saving_and_export(tmp_path):
    names = ["age", "Age", "net pay", "net_pay", "a/b", "7", "年齢", "体重", "class", "_x", "name"]
    kinds = [
        {"type": "number", "knots": (0.0, 1.0, 3.0)},
        {"type": "category", "categories": ("é", "b"), "buckets": 2},
        {"type": "date", "knots": (0.0, 20000.0)},
    ]
    columns = [dataclasses.replace(c, **kinds[i % 3]) for i, c in enumerate(columns_named(names))]
    assert [columns[i].tensor_name for i in (0, 3, 5)] == ["age", "net_pay", "column_7"]
    schema = Schema("table", ("a", "b"), columns=tuple(columns))
    inputs = symbolic_inputs(schema)
    model = keras.Model(inputs, keras.layers.Dense(2)(TableEncoder(schema)(inputs)))
    batch = {name: tf.constant(values) for name, values in schema.synthetic_inputs(5, 0).items()}
    expected = model(batch).numpy()
    assert len(np.unique(expected[:, 0])) == 5

    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "model.keras")(batch), expected
    )

    archive = keras.export.ExportArchive()
    archive.track(model)
    specs = {c.tensor_name: tf.TensorSpec([None], c.dtype, c.tensor_name) for c in columns}
    archive.add_endpoint("serve", lambda raw: {"logits": model(raw)}, [specs])
    archive.write_out(str(tmp_path / "saved"), verbose=False)
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path / "saved"))
        signature = graph.signature_def["serving_default"]
        feed = {signature.inputs[name].name: v for name, v in schema.synthetic_inputs(5, 0).items()}
        served = session.run(signature.outputs["logits"].name, feed)
    np.testing.assert_allclose(served, expected, atol=1e-6)
