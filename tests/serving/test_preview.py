"""The REST API, from the preview and, where it is installed, from tensorflow_model_server."""

import base64
import concurrent.futures
import contextlib
import shutil
import socket
import threading
import time

import numpy as np
import pytest

from tests.serving.client import MODEL, call
from tests.serving.exports import IMAGES, TABLE, VECTORS
from tfdpsc.serving import synthetic, versions
from tfdpsc.serving.preview import Preview

pytestmark = pytest.mark.xdist_group("exports")

MOST_BYTES = 1 << 20
VERSIONS = ("images", "table", "sr")
PREDICT, TABLE_PREDICT = f"{MODEL}:predict", f"{MODEL}/versions/2:predict"
ROW = [0.5] * 6
TABLE_ROW = {"job": "cook", "age_years": 40, "since": ""}


@pytest.fixture(scope="module")
def base(export_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    for name in VERSIONS:
        versions.push(export_of(name).folder, folder)
    return folder


@pytest.fixture(scope="module")
def preview_port(base):
    server = Preview(base, None, MOST_BYTES, lambda folder: None).listen("127.0.0.1", 0)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    yield int(server.effective_port)
    server.task_dispatcher.shutdown()
    server.trigger.pull_trigger(server.close)
    thread.join(10)


@pytest.fixture(scope="module", params=["preview", "tensorflow_model_server"])
def port(request, base):
    if request.param == "preview":
        yield request.getfixturevalue("preview_port")
        return
    if not versions.is_installed():
        pytest.skip("tensorflow_model_server is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free = probe.getsockname()[1]
    with versions.running(base, free) as process:
        deadline, states = time.monotonic() + 120, []
        while states != ["AVAILABLE"] * len(VERSIONS):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)
            with contextlib.suppress(OSError, KeyError):
                states = [entry["state"] for entry in call(free, MODEL)[1]["model_version_status"]]
        yield free


def scores(port, path, body):
    status, answer = call(port, path, body)
    assert status == 200, answer
    if "instances" in body:
        return [row["score"] for row in answer["predictions"]]
    return answer["outputs"]["score"]


def test_status_and_metadata(port):
    listed = call(port, MODEL)[1]["model_version_status"]
    assert {(v["version"], v["state"]) for v in listed} == {(n, "AVAILABLE") for n in "123"}
    assert [v["version"] for v in call(port, f"{MODEL}/versions/2")[1]["model_version_status"]] == [
        "2"
    ]
    described = call(port, f"{MODEL}/metadata")[1]
    signature = described["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert described["model_spec"]["version"] == "3"
    assert signature["inputs"]["inputs"]["dtype"] == "DT_FLOAT"
    assert [d["size"] for d in signature["inputs"]["inputs"]["tensor_shape"]["dim"]] == ["-1", "6"]


def test_row_and_column_forms(port, export_of):
    inputs = VECTORS.synthetic_inputs(300)
    rows, expected = inputs.tolist(), export_of("sr").offline(inputs).score
    named = [{"inputs": row} for row in rows]
    for body in (
        *({"instances": form} for form in (rows, named)),
        *({"inputs": form} for form in (rows, {"inputs": rows})),
    ):
        np.testing.assert_allclose(scores(port, PREDICT, body), expected, rtol=1e-4)


def test_nan_is_rejected(port):
    [row] = call(port, PREDICT, {"instances": [[float("nan")] * 6]})[1]["predictions"]
    assert (row["prediction"], row["accepted"], row["label"]) == (-1, False, "")
    assert row["probabilities"] == pytest.approx([1 / 3] * 3, rel=1e-4)


@pytest.mark.slow
def test_a_table_by_row_and_by_column(port, export_of):
    inputs = TABLE.synthetic_inputs(3)
    inputs["job"][0], inputs["age_years"][1] = "", np.nan
    columns = {name: values.tolist() for name, values in inputs.items()}
    rows = [{name: values[i] for name, values in columns.items()} for i in range(3)]
    expected = export_of("table").offline(inputs).score
    for body in ({"instances": rows}, {"inputs": columns}):
        np.testing.assert_allclose(scores(port, TABLE_PREDICT, body), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("version", "schema", "signature"), [(1, IMAGES, "image_bytes"), (2, TABLE, "examples")]
)
@pytest.mark.slow
def test_base64(port, export_of, version, schema, signature):
    inputs, made = schema.synthetic_inputs(2), export_of(VERSIONS[version - 1])
    contents = [*synthetic.encoded(schema, inputs), b"neither"]
    rows = [{"b64": base64.b64encode(content).decode()} for content in contents]
    body = {"signature_name": signature, "instances": rows}
    *good, bad = scores(port, f"{MODEL}/versions/{version}:predict", body)
    np.testing.assert_allclose(good, made.offline(inputs).score, rtol=1e-3)
    assert bad > made.method.bound


def test_base64_needs_no_padding_and_may_be_wrapped(port):
    def score(text):
        body = {"instances": [{**TABLE_ROW, "job": {"b64": text}}]}
        return scores(port, TABLE_PREDICT, body)

    plain = scores(port, TABLE_PREDICT, {"instances": [TABLE_ROW], "signature_name": ""})
    assert score("Y29vaw==") == score("Y29vaw") == score("Y29v\naw==\n") == plain != score("")


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/other", None, 400),
        (PREDICT, None, 400),
        (MODEL, {"instances": [ROW]}, 400),
        (f"{MODEL}/versions/last:predict", {"instances": [ROW]}, 400),
        (f"{MODEL}:classify", {"examples": [{"inputs": ROW}]}, 400),
        (f"{MODEL}:regress", {"examples": [{"inputs": ROW}]}, 400),
        (f"{MODEL}/versions/9:predict", {"instances": [ROW]}, 404),
        ("/v1/models/other", None, 404),
        ("/models/tfdpsc", None, 404),
    ],
)
def test_a_malformed_path_is_a_bad_request_and_a_wrong_name_is_not_found(port, path, body, status):
    assert call(port, path, body)[0] == status


def test_one_output_is_not_named(port):
    body = {"signature_name": "score", "instances": [0.0, 2.0]}
    assert call(port, PREDICT, body) == (200, {"predictions": [True, False]})


WRONG = [
    (PREDICT, b"{"),
    (PREDICT, b"[]"),
    (PREDICT, {}),
    (PREDICT, {"instances": []}),
    (PREDICT, {"instances": [ROW], "inputs": [ROW]}),
    (PREDICT, {"instances": [ROW, ROW[1:]]}),
    (PREDICT, {"instances": [["0.5"] * 6]}),
    (PREDICT, {"instances": [[None] * 6]}),
    (PREDICT, {"instances": [{"other": ROW}]}),
    (PREDICT, {"instances": [ROW], "signature_name": "other"}),
    (PREDICT, {"instances": [ROW], "signature_name": None}),
    (PREDICT, {"instances": [ROW, {"inputs": ROW}]}),
    (PREDICT, {"instances": [{"inputs": ROW}, ROW]}),
    (TABLE_PREDICT, {"instances": [{"job": "cook"}]}),
    (TABLE_PREDICT, {"instances": [{**TABLE_ROW, "job": 1}]}),
    (TABLE_PREDICT, {"instances": [{**TABLE_ROW, "other": 1}]}),
    (f"{MODEL}/versions/9:predict", {"instances": [ROW]}),
    ("/v1/models/other:predict", {"instances": [ROW]}),
    ("/v1/other", None),
]
# The real server has no such limits, or leaves them to the graph.
WRONG_FOR_THE_PREVIEW = [
    (PREDICT, b"\xff\xfe\xfd"),
    (PREDICT, b"[" * 100_000),
    (PREDICT, b'{"instances": %b%b}' % (b"[" * 100, b"]" * 100)),
    (PREDICT, {"instances": [ROW[1:]]}),
    (PREDICT, {"instances": [[ROW] * 6]}),
    (PREDICT, {"instances": [[10**400] * 6]}),
    (PREDICT, {"instances": [ROW] * 4097}),
    (PREDICT, {"instances": [ROW], "signature_name": ["score"]}),
    (PREDICT, {"instances": [ROW], "signature_name": "__saved_model_init_op"}),
    (TABLE_PREDICT, {"inputs": {"job": ["cook"], "age_years": [1, 2], "since": [""]}}),
    (TABLE_PREDICT, {"instances": [{**TABLE_ROW, "job": {"b64": "?"}}]}),
    (TABLE_PREDICT, {"instances": [{**TABLE_ROW, "job": "\ud800"}]}),
]


def is_refused(port, path, body):
    status, answer = call(port, path, body)
    return 400 <= status < 500 and bool(answer["error"])


def test_32_clients_get_their_own_answers_among_wrong_requests(port, export_of):
    inputs = VECTORS.synthetic_inputs(32 * 3).reshape(32, 3, 6)
    expected = export_of("sr").offline(inputs.reshape(-1, 6)).score.reshape(32, 3)
    together = threading.Barrier(32, timeout=60)

    def client(number):
        together.wait()
        assert is_refused(port, *WRONG[number % len(WRONG)]), WRONG[number % len(WRONG)]
        return scores(port, PREDICT, {"instances": inputs[number].tolist()})

    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        np.testing.assert_allclose(list(pool.map(client, range(32))), expected, rtol=1e-4)


@pytest.mark.parametrize("number", range(len(WRONG_FOR_THE_PREVIEW)))
def test_the_preview_refuses(preview_port, number):
    assert is_refused(preview_port, *WRONG_FOR_THE_PREVIEW[number])


def test_an_oversized_body(preview_port):
    status, answer = call(preview_port, PREDICT, b" " * (3 * MOST_BYTES))
    assert status == 413 and "1,048,576 bytes" in answer["error"]


def test_a_png_with_damaged_pixels_fails_only_its_own_request(preview_port):
    [png] = synthetic.encoded(IMAGES, IMAGES.synthetic_inputs(1))
    damaged = base64.b64encode(png[:60] + bytes(20) + png[80:]).decode()
    body = {"signature_name": "image_bytes", "instances": [{"b64": damaged}]}
    assert is_refused(preview_port, f"{MODEL}/versions/1:predict", body)


def test_a_new_version_is_announced_and_served_unless_one_is_pinned(export_of, tmp_path):
    versions.push(export_of("sr").folder, tmp_path)
    announced = []
    following = Preview(tmp_path, None, MOST_BYTES, announced.append).app.test_client()
    pinned = Preview(tmp_path, 1, MOST_BYTES, lambda folder: None).app.test_client()
    versions.push(export_of("de").folder, tmp_path)

    assert following.get(f"{MODEL}/metadata").json["model_spec"]["version"] == "2"
    assert [folder.name for folder in announced] == ["1", "2"]
    assert pinned.get(f"{MODEL}/metadata").json["model_spec"]["version"] == "1"
    assert pinned.get(f"{MODEL}/versions/2").status_code == 404
    shutil.copytree(tmp_path / "1", tmp_path / "3", ignore=shutil.ignore_patterns("*.index"))
    (tmp_path / "3/saved_model.pb").write_bytes(b"damaged")
    assert following.post(PREDICT, json={"instances": [ROW]}).status_code == 503
