"""A small stand-in for TensorFlow Serving's REST API, for trying a model without it."""

import base64
import contextlib
import functools
import json
import logging
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flask
import numpy as np
import tensorflow as tf
import waitress
from flask import abort, request
from google.protobuf.json_format import MessageToDict
from werkzeug.exceptions import BadRequest, HTTPException

from tfdpsc.errors import InputError, refusing
from tfdpsc.serving import signatures, versions
from tfdpsc.serving.predictions import LocalSession

_LOADED_VERSIONS = 4
# A body up to this many times the limit is read to its end, so that the client sees the answer.
_PATIENCE = 8
_MODEL = f"/v1/models/{signatures.MODEL_NAME}"
_ROUTE = re.compile(r"(/v1/models/[^/:]+)(?:/versions/([0-9]{1,18}))?(|/metadata|:predict)")
# The JSON values that each type of tensor takes, and those in words.
_VALUES: dict[tf.DType, tuple[set[type], str]] = {
    tf.float32: ({int, float}, "numbers, with NaN for a missing one"),
    tf.int64: ({int}, "64-bit integers"),
    tf.bool: ({bool}, "true or false, or else all strings"),
    tf.string: ({str, dict}, 'valid Unicode or {"b64": …}, with "" for a missing one'),
}


class Preview:
    """Serves the versions under `base`, those pushed later too, or only `version`.

    Args:
        most_bytes: The largest request body.
        announce: Is given each version's folder when it is loaded.

    Attributes:
        app: The WSGI application.
    """

    def __init__(
        self, base: Path, version: int | None, most_bytes: int, announce: Callable[[Path], None]
    ) -> None:
        @functools.lru_cache(_LOADED_VERSIONS)
        def load(folder: Path) -> LocalSession:
            session = LocalSession(folder)
            announce(folder)
            return session

        self._base, self._version, self._most_bytes = base, version, most_bytes
        self._load, self._loading = load, threading.Lock()
        load(versions.require_versions(base, version)[-1])
        self.app = flask.Flask(__name__, static_folder=None)
        self.app.before_request(self._answer)  # It routes by itself, as the real server does.
        self.app.errorhandler(HTTPException)(
            lambda error: ({"error": error.description}, error.code)
        )

    def listen(self, host: str, port: int) -> Any:
        """Binds the port, and returns a server to `run` and `close`."""
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A queue is no fault.
        options = {"ident": "tfdpsc-preview", "max_request_body_size": _PATIENCE * self._most_bytes}
        with refusing(f"Cannot listen on {host}, port {port}.", "Give another --port or --host."):
            return waitress.create_server(self.app, host=host, port=port, **options)

    def _answer(self) -> dict[str, Any]:
        route = _ROUTE.fullmatch(request.path)
        if not route or request.method != ("POST" if route[3] == ":predict" else "GET"):
            status = 400 if request.path.startswith("/v1/") else 404
            abort(status, f"No such call. POST to {_MODEL}:predict, or GET it or its /metadata.")
        model, version, action = route.groups()
        wanted = {version and int(version), self._version}
        folders = [f for f in versions.list_versions(self._base) if wanted <= {None, int(f.name)}]
        if model != _MODEL or not folders:
            abort(404, f"No such model or version. GET {_MODEL} lists them.")
        numbers = [str(int(folder.name)) for folder in reversed(folders)]
        if not action:
            state = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
            return {"model_version_status": [{"version": number, **state} for number in numbers]}
        try:
            with self._loading:
                session = self._load(folders[-1])
        except InputError as error:  # The fault is the server's, not the request's.
            self.app.logger.error("%s", error)
            abort(503, "That version cannot be loaded.")
        if action == "/metadata":
            described = {
                key: MessageToDict(signature, preserving_proto_field_name=True)
                for key, signature in session.signatures.items()
            }
            spec = {"name": signatures.MODEL_NAME, "signature_name": "", "version": numbers[0]}
            return {"model_spec": spec, "metadata": {"signature_def": {"signature_def": described}}}
        if len(request.get_data()) > self._most_bytes:
            abort(413, f"The body is over {self._most_bytes:,} bytes. Send fewer rows at a time.")
        return _predict(session, request.get_data())


def _predict(session: LocalSession, body: bytes) -> dict[str, Any]:
    """Answers in the form in which the inputs came: `instances` by row, `inputs` by column."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        abort(400, f"The body is not valid JSON: {error}.")
    if not isinstance(content, dict) or ("instances" in content) == ("inputs" in content):
        abort(400, 'The body must be an object with either "instances" or "inputs".')
    signature, inputs = _inputs(content, session.signatures)
    rows, size = len(next(iter(inputs.values()))), signatures.BATCH_ROWS
    batches = (signatures.taken(inputs, slice(i, i + size)) for i in range(0, rows, size))
    try:
        outputs = signatures.joined([session.run(signature, batch) for batch in batches])
    except tf.errors.InvalidArgumentError:  # Its message has a stack, with the server's paths.
        abort(400, "The model cannot read an input. Check for a damaged file.")
    columns = {
        name: [text.decode() for text in values] if values.dtype == object else values.tolist()
        for name, values in outputs.items()
    }
    key = "predictions" if "instances" in content else "outputs"
    if len(columns) == 1:
        return {key: next(iter(columns.values()))}
    by_row = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return {key: list(by_row) if "instances" in content else columns}


def _inputs(content: dict[str, Any], known: Any) -> tuple[str, dict[str, np.ndarray]]:
    """Returns a request's signature and its tensors, which fit that one of the `known`."""
    if (signature := content.get("signature_name", "")) == "":  # null is refused, not left out.
        signature = signatures.DEFAULT
    offered = sorted(name for name in known if known[name].inputs)
    if signature not in offered:
        abort(400, f"signature_name must be one of {', '.join(offered)}.")
    names, rows = sorted(known[signature].inputs), content.get("instances")

    def is_named(value: Any) -> bool:
        return isinstance(value, dict) and sorted(value) == names

    columns: dict[str, Any]
    if isinstance(rows, list) and all(map(is_named, rows)):
        columns = {name: [row[name] for row in rows] for name in names}
    elif is_named(content.get("inputs")):
        columns = content["inputs"]
    elif len(names) == 1:
        columns = {names[0]: content.get("inputs", rows)}
    else:
        abort(400, f'Name exactly these inputs: {", ".join(names)}. A missing value is "" or NaN.')
    cells = {name: np.array(columns[name], object) for name in names}
    may_switch = signature == signatures.DEFAULT and signatures.BOOLEANS in offered
    if may_switch and any(bool in map(type, each.ravel()) for each in cells.values()):
        signature = signatures.BOOLEANS
    inputs = {name: _tensor(name, cells[name], known[signature].inputs[name]) for name in names}
    if len(set(map(len, inputs.values()))) > 1:
        abort(400, "The inputs differ in length. Give each one value for every row.")
    return signature, inputs


def _tensor(name: str, cells: np.ndarray, spec: Any) -> np.ndarray:
    dtype, shape = tf.as_dtype(spec.dtype), tuple(dim.size for dim in spec.tensor_shape.dim[1:])
    (kinds, words), most = _VALUES[dtype], signatures.MOST_ROWS
    has_shape = cells.ndim and cells.shape[1:] == shape and 1 <= len(cells) <= most
    if has_shape and set(map(type, cells.ravel())) <= kinds:
        with contextlib.suppress(ValueError, OverflowError), np.errstate(over="ignore"):
            if dtype == tf.string:
                return np.frompyfunc(_bytes, 1, 1)(cells)
            return cells.astype(dtype.as_numpy_dtype)
    raise BadRequest(f"{name} must be a list of 1 to {most:,} rows of shape {shape}: {words}.")


def _bytes(value: str | dict[str, Any]) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if len(value) != 1 or not isinstance(value.get("b64"), str):
        raise ValueError("Not Base64")
    text = "".join(value["b64"].split())  # The real server needs no padding either.
    return base64.b64decode(text if "=" in text else text + "=" * (-len(text) % 4), validate=True)
