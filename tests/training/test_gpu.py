"""What a GPU would change, emulated on the CPU."""

import shutil
import sys
import types
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfdpsc as library
from tests.serving import exports
from tests.support import blobs, dense, executions, read, spends, tfdpsc
from tfdpsc import runtime
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models import probing
from tfdpsc.models.network import Network
from tfdpsc.models.tf_internals import nodes_of
from tfdpsc.serving import saved_model, validation
from tfdpsc.serving.predictions import LocalSession
from tfdpsc.serving.validation import read_meta_graph
from tfdpsc.training.devices import Distribution

pytestmark = [
    pytest.mark.unchecked,
    pytest.mark.skipif(runtime.has_nvidia_driver(), reason="It emulates a GPU"),
]
FIRST = {"data_format": "channels_first"}


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(runtime, "has_nvidia_driver", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def keras_sees_a_gpu(monkeypatch):
    recurrent = sys.modules["keras.src.backend.tensorflow.rnn"]
    monkeypatch.setattr(recurrent, "_is_gpu_available", lambda: True)
    monkeypatch.setattr("keras.src.backend.tensorflow.nn._cpu_only", lambda: False)


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA's wheels are for Linux")
def test_pips_cusolver_is_loaded_only_beside_a_driver(tmp_path, monkeypatch, request):
    stand_in = tmp_path / "nvidia/cusolver/lib/libcusolver.so.11"
    stand_in.parent.mkdir(parents=True)
    shutil.copy(np.random.bit_generator.__file__, stand_in)  # Any shared library will do.
    monkeypatch.syspath_prepend(tmp_path)
    runtime.set_defaults()
    assert str(stand_in) not in Path("/proc/self/maps").read_text()
    request.getfixturevalue("driver")
    runtime.set_defaults()
    assert str(stand_in) in Path("/proc/self/maps").read_text()


class TestTheChoice:
    @pytest.mark.parametrize("command", ["run", "tune"])
    def test_gpu_refuses_before_spending(self, command, tmp_path, capsys):
        assert tfdpsc(command, output_dir=tmp_path, device="gpu") == 2
        assert "no NVIDIA driver" in capsys.readouterr().err and spends(tmp_path) == []

    def test_gpu_refuses_from_python(self, driver, tmp_path):
        with pytest.raises(InputError, match=r"\[gpu\] extra"):
            library.fit(None, *blobs(), device="gpu", output_dir=tmp_path)
        assert spends(tmp_path) == []

    def test_a_driver_without_a_gpu_warns_unless_that_was_meant(self, driver, monkeypatch, caplog):
        Distribution().group()
        assert "runs on the CPU" in caplog.text
        caplog.clear()
        Distribution(device="cpu").group()
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        Distribution().group()
        assert caplog.text == ""

    def test_mirrored_warns_of_a_single_device(self, monkeypatch, caplog):
        first, _ = tf.config.list_logical_devices("CPU")
        Distribution("mirrored").group()
        assert "only one" not in caplog.text
        monkeypatch.setattr(
            tf.config, "list_logical_devices", lambda kind: [first] * (kind == "CPU")
        )
        Distribution("mirrored").group()
        assert "only one CPU" in caplog.text

    def test_cpu_hides_the_gpus_or_says_that_it_is_too_late(self, monkeypatch):
        visible = {"GPU": ["a GPU"]}
        monkeypatch.setattr(tf.config, "get_visible_devices", visible.get)
        monkeypatch.setattr(
            tf.config, "set_visible_devices", lambda own, kind: visible.update(GPU=own)
        )
        Distribution(device="cpu").group()
        assert visible == {"GPU": []}

        def started(*_):
            raise RuntimeError("Visible devices cannot be modified after being initialized")

        visible["GPU"] = ["a GPU"]
        monkeypatch.setattr(tf.config, "set_visible_devices", started)
        with pytest.raises(InputError, match="too late"):
            Distribution(device="cpu").group()

    @pytest.mark.slow
    def test_it_is_recorded_and_neither_trains_again_nor_is_remembered(self, quick, capsys):
        out = quick["output_dir"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Distribution, "select_device", lambda self: None)
            assert tfdpsc("train", **quick, device="gpu") == 0
        device = read(out / "summary.json")["device"]
        assert device == {
            "type": "cpu",
            "name": "CPU",
            "count": 1,
            "engine": "layerwise",
            "xla": False,
        }
        assert "Trained on: CPU, by the layerwise engine, without XLA" in capsys.readouterr().out
        assert tfdpsc("evaluate", output_dir=out) == 0
        assert tfdpsc("train", **quick, device="cpu") == 0
        assert executions(out, "Trainer") == 1


@pytest.mark.parametrize("way_in", ["training", "safety check", "stored model", "export"])
def test_tensor_float_32_is_off_on_every_way_to_a_model(way_in, tmp_path):
    exports.member(exports.VECTORS, "linear").network.save(tmp_path)
    function = saved_model.traced(lambda x: {"y": tf.abs(x)}, tf.TensorSpec([], name="x"))
    saved_model.save_signatures({"f": function}, tmp_path)
    tf.config.experimental.enable_tensor_float_32_execution(True)
    {
        "training": Distribution().group,
        "safety check": lambda: probing.find_problems(dense(6, 3)),
        "stored model": lambda: Network.load(tmp_path),
        "export": lambda: LocalSession(tmp_path),
    }[way_in]()
    assert not tf.config.experimental.tensor_float_32_execution_enabled()


class TestExports:
    def test_a_stored_recurrent_model_is_traced_without_cudnn(self, tmp_path, request):
        recurrent = keras.layers.Bidirectional(keras.layers.LSTM(2, return_sequences=True))
        layers = [keras.Input((3, 2)), recurrent, keras.layers.GRU(2), keras.layers.Dense(3)]
        schema, model = Schema("array", exports.CLASSES, (3, 2)), keras.Sequential(layers)
        exports.member(schema, model).network.save(tmp_path)
        request.getfixturevalue("keras_sees_a_gpu")

        def problems(model):
            spec = tf.TensorSpec([None, 3, 2], name="x")
            graph = saved_model.traced(model, spec).graph.as_graph_def()
            return validation.graph_problems(types.SimpleNamespace(graph_def=graph))

        assert "cuDNN" in problems(model)[0]
        assert problems(Network.load(tmp_path).head) == []

    def test_channels_first_operations_give_the_same_with_channels_last(self, tmp_path):
        generator = np.random.default_rng(0)
        x, flat, deep = (
            generator.normal(size=shape).astype(np.float32)
            for shape in [(2, 4, 8, 6), (3, 2, 4, 4), (2, 3, 2, 4, 4)]
        )
        pads = [[0, 0], [1, 2], [0, 1], [0, 0]]

        def operations(x, is_first):
            two, three = ("NCHW", "NCDHW") if is_first else ("NHWC", "NDHWC")
            order = [0, 3, 1, 2] if is_first else [0, 1, 2, 3]
            volume, size = tf.stack([x, -x], 2 if is_first else 1), np.take([2, 16, 6, 4], order)
            results = [
                tf.nn.conv2d(x, flat, (2, 1), [pads[axis] for axis in order], two),
                tf.nn.conv2d(x, flat, 1, "SAME", two, (2, 1)),
                tf.nn.depthwise_conv2d(x, flat, [1, 1, 1, 1], "VALID", two),
                tf.nn.conv2d_transpose(x, flat, size.astype(np.int32), (2, 1), "SAME", two),
                tf.nn.max_pool2d(x, (3, 2), (1, 2), "SAME", two),
                tf.nn.avg_pool2d(x, (3, 2), (2, 1), "VALID", two),
                tf.nn.depth_to_space(x, 2, two),
                tf.nn.convolution(volume, deep, (1, 2, 1), "SAME", three),
            ]
            if is_first:
                results = [tf.experimental.numpy.moveaxis(each, 1, -1) for each in results]
            return {str(number): each for number, each in enumerate(results)}

        traced = saved_model.traced(lambda x: operations(x, True), tf.TensorSpec(x.shape, name="x"))
        saved_model.save_signatures({"f": traced}, tmp_path)
        nodes = nodes_of(read_meta_graph(tmp_path).graph_def)
        assert not any(n.attr["data_format"].s.startswith(b"NC") for n in nodes)
        found = LocalSession(tmp_path).run("f", {"x": x})
        for name, expected in operations(np.moveaxis(x, 1, -1), False).items():
            np.testing.assert_allclose(found[name], expected, atol=1e-4)

    @pytest.mark.slow
    def test_validation_is_without_onednn_and_a_channels_first_model_passes_it(
        self, keras_sees_a_gpu, tmp_path, monkeypatch
    ):
        layers = [
            keras.layers.Conv2D(4, 3, **FIRST),
            keras.layers.SeparableConv2D(4, 2, **FIRST),
            keras.layers.MaxPooling2D(**FIRST),
            keras.layers.Flatten(),
            keras.layers.Dense(3),
        ]
        model = keras.Sequential([keras.Input((2, 8, 8)), *layers])
        schema = Schema("array", exports.CLASSES, (2, 8, 8))
        assert exports.exported(tmp_path / "portable", schema, model, "sctd").problems() == ""
        monkeypatch.setattr(saved_model, "rewrite", lambda function: None)
        assert "NHWC" in exports.exported(tmp_path / "as traced", schema, model).problems()
