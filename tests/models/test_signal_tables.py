"""A table with a signal in each row, and the models that take steps."""

import keras
import numpy as np
import pytest
from keras import layers

from tfdpsc.data.schema import Column, Schema
from tfdpsc.errors import InputError
from tfdpsc.models import graph, input_adapters
from tfdpsc.models.settings import ModelChoice

X = np.random.default_rng(0).normal(size=(3, 12)).astype("float32")
COLUMNS = tuple(Column(str(i), f"column_{i}", "number", knots=(0, 1, 2)) for i in range(12))


def adapted(model, columns=COLUMNS):
    schema = Schema("table", ("a", "b"), columns=columns)
    inputs = input_adapters.inputs_to_build(model, schema)
    model = graph.assemble(inputs, model(inputs), "model")
    return input_adapters.taking_named_inputs(model, schema, ModelChoice())


@pytest.mark.parametrize("shape", [(12, 1), (None, 1), (6, 2), None])
def test_the_columns_are_the_steps_in_their_order(shape):
    first = [keras.Input(shape)] if shape else []
    model = keras.Sequential([*first, layers.Conv1D(2, 3), layers.GlobalMaxPooling1D()])
    served = adapted(model)({c.tensor_name: X[:, i] for i, c in enumerate(COLUMNS)})
    np.testing.assert_allclose(served, model(X.reshape(3, -1, shape[1] if shape else 1)), 1e-5)


def test_another_column_is_refused_with_a_cure_that_fits():
    model = keras.Sequential([keras.Input((12, 1)), layers.GRU(2)])
    with pytest.raises(InputError, match=r"13 columns, and not all are numbers.*--drop_columns"):
        adapted(model, (*COLUMNS, Column("ward", "ward", "category", categories=("a",))))
    assert adapted(model).output_shape == (None, 2)
