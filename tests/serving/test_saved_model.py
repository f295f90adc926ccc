import errno
import re
import resource
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from tests.serving.exports import CHECKPOINTS, CLASSES, METHODS, VECTORS, exported, member
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Column, Schema, columns_named
from tfdpsc.data.spelling import Spelling
from tfdpsc.models.build import build_network
from tfdpsc.models.network import Network
from tfdpsc.models.settings import ModelChoice
from tfdpsc.models.stored import shareable_model
from tfdpsc.selection.rules import SingleThreshold
from tfdpsc.selection.scores import Member, Method, softmax_response
from tfdpsc.selection.selector import Selector
from tfdpsc.serving import saved_model, signatures, synthetic
from tfdpsc.serving.predictions import LocalSession, answer_all
from tfdpsc.training.checkpoints import Checkpoint

pytestmark = pytest.mark.xdist_group("exports")

MLP_WEIGHTS = 6 * 128 + 128 + 128 * 3 + 3


def stored_values(folder):
    shapes = tf.train.list_variables(str(folder / "variables/variables"))
    return sum(int(np.prod(shape)) for name, shape in shapes if "OBJECT_GRAPH" not in name)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_decides_as_offline_and_rejects_rows_that_are_not_finite(export_of, name):
    made, inputs = export_of(name), VECTORS.synthetic_inputs(10)
    offline = made.scores
    broken = np.zeros((3, 6), np.float32)
    broken[:, 2] = [np.nan, np.inf, -np.inf]
    served = LocalSession(made.folder).run(
        signatures.DEFAULT, {"inputs": np.vstack([inputs, broken])}
    )

    np.testing.assert_allclose(served["score"][:10], offline.score, rtol=1e-4)
    expected = [*np.where(offline.score <= made.threshold, offline.top_class, -1), -1, -1, -1]
    assert served["prediction"].tolist() == expected
    assert served["accepted"].sum() == 5
    assert [text.decode() for text in served["label"]] == [(*CLASSES, "")[i] for i in expected]
    assert np.isfinite(served["score"]).all() and np.isfinite(served["probabilities"]).all()


@pytest.mark.parametrize(
    ("name", "copies"),
    [("sr", 1), ("mcdo", 1), ("sctd", CHECKPOINTS), ("de", 2)],
)
def test_it_holds_only_the_variables_that_its_method_reads(export_of, name, copies):
    assert stored_values(export_of(name).folder) == copies * MLP_WEIGHTS


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_batched_checkpoints_give_their_own_probabilities(model):
    network, generator = member(VECTORS, model).network, np.random.default_rng(0)
    shapes = [variable.shape for variable in network.head.trainable_variables]
    history = [[generator.normal(size=shape).astype("f4") for shape in shapes] for _ in range(3)]
    features = tf.constant(VECTORS.synthetic_inputs(4))
    stacked = Member(network, [Checkpoint(t, t, weights) for t, weights in enumerate(history, 1)])
    together = tf.nn.softmax(stacked.run_checkpoints(features, np.array([0, 2])))
    for index, weights in enumerate(history[::2]):
        for variable, value in zip(network.head.trainable_variables, weights, strict=True):
            variable.assign(value)
        alone = tf.nn.softmax(network.head(features))
        np.testing.assert_allclose(together[:, index], alone, atol=1e-5)


def test_thinning_leaves_checkpoints_out(tmp_path):
    exported(tmp_path, VECTORS, "mlp", "sctd", serve_checkpoints=2)
    assert stored_values(tmp_path) == 2 * MLP_WEIGHTS


@pytest.mark.parametrize(
    "name",
    ["images", "table", *(pytest.param(n, marks=pytest.mark.slow) for n in ("lookup", "grouped"))],
)
def test_every_kind_of_model_is_blessed(export_of, name):
    assert export_of(name).problems() == ""


@pytest.mark.slow
def test_an_imported_graph_is_blessed(tmp_path):
    module = tf.Module()
    generator = np.random.default_rng(0)
    module.kernels = [tf.Variable(generator.normal(size=s).astype("f4")) for s in [(6, 5), (5, 3)]]
    function = saved_model.traced(
        lambda x: tf.tanh(x @ module.kernels[0]) @ module.kernels[1],
        tf.TensorSpec([None, 6], name="x"),
    )
    tf.saved_model.save(module, str(tmp_path / "theirs"), function)
    choice = ModelChoice(str(tmp_path / "theirs"), weights="public")
    assert exported(tmp_path / "ours", VECTORS, choice, "sctd").problems() == ""


def test_warm_up_requests_are_prediction_logs_made_from_the_schema(export_of):
    path = export_of("images").folder / "assets.extra/tf_serving_warmup_requests"
    records = tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
    requests = [prediction_log_pb2.PredictionLog.FromString(r).predict_log.request for r in records]
    assert {r.model_spec.signature_name for r in requests} == {"serving_default", "image_bytes"}
    np.testing.assert_array_equal(
        tf.make_ndarray(requests[0].inputs["inputs"]),
        export_of("images").selector.schema.synthetic_inputs(1),
    )


def test_a_full_disk_is_an_os_error(tmp_path):
    layers = [keras.Input((6,)), keras.layers.Dense(100_000), keras.layers.Dense(3)]
    selector = Selector(VECTORS, [member(VECTORS, keras.Sequential(layers))])
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        with pytest.raises(OSError) as caught:
            saved_model.write_saved_model(
                selector, Method(softmax_response), SingleThreshold(0.5), tmp_path
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.errno == errno.ENOSPC


def test_many_classes_are_answered_a_few_rows_at_a_time():
    schema, sizes = Schema("array", tuple(map(str, range(1000))), (1,)), []

    def decide(inputs):
        sizes.append(len(inputs))
        answers = dict.fromkeys(("prediction", "accepted", "score", "probabilities"), inputs[:, 0])
        return answers | {"label": np.full(len(inputs), b"", object)}

    answers = answer_all(decide, Records(np.arange(500.0)[:, None], None), schema)
    assert answers.score.tolist() == list(range(500)) and max(sizes) < 100


@pytest.mark.slow
def test_a_column_may_be_named_as_a_part_of_the_model_or_of_its_graph(tmp_path):
    def table(names):
        named = columns_named(sorted(names))
        numbers = (Column(c.name, c.tensor_name, "number", knots=(0.0, 1.0)) for c in named)
        return Schema("table", CLASSES, columns=tuple(numbers), spelling=Spelling())

    build_network(ModelChoice("mlp"), table("ab")).save(tmp_path)
    words = {"Age", "features", "unknown", "unknown_0", "args_0", "inputs", "kwargs", "spec"}
    words |= {"stack", "minimum", "input_layer", "input_layer_2", "keras_tensor", "examples"}
    for path in tmp_path.glob("*.keras"):
        with zipfile.ZipFile(path) as archive:
            words |= set(re.findall(r"\b[a-z]\w*", archive.read("config.json").decode()))
    schema = table(words | {"class_name", "config", "shared_object_id", "table_encoder"})
    made = exported(tmp_path / "export", schema, "mlp")
    assert made.problems() == ""
    inputs, loaded = schema.synthetic_inputs(10), tf.saved_model.load(str(made.folder))
    answers = loaded.signatures["serving_default"](**inputs)
    np.testing.assert_allclose(answers["score"], made.scores.score, rtol=1e-4)
    examples = tf.constant(synthetic.encoded(schema, inputs))
    np.testing.assert_allclose(loaded.signatures["examples"](examples)["score"], answers["score"])
    made.selector.members[0].network.save(tmp_path)
    Network.load(tmp_path, shipped=True)
    (tmp_path / "shipped.keras").write_bytes(shareable_model(tmp_path))
    assert len(keras.saving.load_model(tmp_path / "shipped.keras").inputs) == len(schema.columns)
