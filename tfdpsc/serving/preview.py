"""A small stand-in for TensorFlow Serving's REST API, for trying a model without it."""

import base64
import dataclasses
import functools
import itertools
import json
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import flask
import numpy as np
import tensorflow as tf
import waitress
from google.protobuf import json_format
from werkzeug import exceptions

from tfdpsc.errors import InputError
from tfdpsc.serving import signatures, versions
from tfdpsc.serving.sessions import LocalSession
from tfdpsc.serving.signatures import joined, taken

_LOADED_VERSIONS = 4
# A body up to this many times the limit is read to its end, so that the client sees the answer.
_PATIENCE = 8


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
        self._base, self._version, self._announce = base, version, announce
        self._loading = threading.Lock()
        self._cached = functools.lru_cache(_LOADED_VERSIONS)(self._load)
        self._session(versions.require_versions(base, version)[-1])

        self.app = flask.Flask(__name__, static_folder=None)
        self.app.config["MAX_CONTENT_LENGTH"] = self._most_bytes = most_bytes
        self.app.config["PROVIDE_AUTOMATIC_OPTIONS"] = self.app.url_map.merge_slashes = False
        self.app.before_request(_require_route)
        for model in ("/v1/models/<name>", "/v1/models/<name>/versions/<int:version>"):
            self.app.add_url_rule(model, "status", self._status)
            self.app.add_url_rule(f"{model}/metadata", "metadata", self._metadata)
            self.app.add_url_rule(f"{model}:predict", "predict", self._predict, methods=["POST"])
        for kind in (exceptions.HTTPException, InputError, tf.errors.InvalidArgumentError):
            self.app.register_error_handler(kind, self._refusal)

    def listen(self, host: str, port: int) -> Any:
        """Binds the port, and returns a server to `run` and `close`."""
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A queue is no fault.
        try:
            return waitress.create_server(
                self.app,
                host=host,
                port=port,
                ident="tfdpsc-preview",
                max_request_body_size=_PATIENCE * self._most_bytes,
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot listen on {host}, port {port}: {str(error).rstrip('.')}. Give another "
                "--port or --host."
            ) from error

    def _status(self, name: str, version: int | None = None) -> flask.Response:
        state = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
        newest_first = reversed(self._folders(name, version))
        listed = [{"version": str(int(folder.name)), **state} for folder in newest_first]
        return _json({"model_version_status": listed})

    def _metadata(self, name: str, version: int | None = None) -> flask.Response:
        folder = self._folders(name, version)[-1]
        described = {
            key: json_format.MessageToDict(signature, preserving_proto_field_name=True)
            for key, signature in self._session(folder).signatures.items()
        }
        spec = {"name": name, "signature_name": "", "version": str(int(folder.name))}
        metadata = {"signature_def": {"signature_def": described}}
        return _json({"model_spec": spec, "metadata": metadata})

    def _predict(self, name: str, version: int | None = None) -> flask.Response:
        try:
            session = self._session(self._folders(name, version)[-1])
        except InputError as error:  # The fault is the server's, not the request's.
            self.app.logger.error("%s", error)
            raise exceptions.ServiceUnavailable("That version cannot be loaded.") from error
        request = parse_request(flask.request.get_data(), session.signatures)
        size = signatures.BATCH_ROWS
        batches = (taken(request.inputs, slice(i, i + size)) for i in range(0, request.rows, size))
        return _json(request.response(joined([session.run(request.signature, b) for b in batches])))

    def _folders(self, name: str, version: int | None) -> list[Path]:
        folders = [
            folder
            for folder in versions.list_versions(self._base)
            if {version, self._version} <= {None, int(folder.name)}
        ]
        if name != signatures.MODEL_NAME or not folders:
            raise exceptions.NotFound(
                f"No such model or version. GET /v1/models/{signatures.MODEL_NAME} lists them."
            )
        return folders

    def _session(self, folder: Path) -> LocalSession:
        with self._loading:
            return self._cached(folder)

    def _load(self, folder: Path) -> LocalSession:
        session = LocalSession(folder)
        self._announce(folder)
        return session

    def _refusal(self, error: Exception) -> flask.Response:
        if isinstance(error, exceptions.RequestEntityTooLarge):
            text = f"The body is over {self._most_bytes:,} bytes. Send fewer rows at a time."
            return _json({"error": text}, 413)
        if isinstance(error, exceptions.HTTPException):
            return _json({"error": error.description}, error.code or 500)
        if isinstance(error, InputError):
            return _json({"error": str(error)}, 400)
        # TensorFlow's own message holds a stack trace with the server's paths.
        return _json({"error": "The model cannot read an input. Check for a damaged file."}, 400)


def _require_route() -> None:
    """Under /v1/ the real server answers a wrong path or verb with 400. 404 is for a wrong name."""
    request = flask.request
    is_routed = request.view_args is not None and ":" not in request.view_args["name"]
    if request.path.startswith("/v1/") and not is_routed:
        raise InputError(
            f"Malformed request. POST to /v1/models/{signatures.MODEL_NAME}:predict, or GET that "
            "model's status or /metadata. It has no signature for :classify or :regress."
        )


def _json(content: Any, status: int = 200) -> flask.Response:
    return flask.Response(json.dumps(content), status, mimetype="application/json")


@dataclasses.dataclass(frozen=True, eq=False)
class PredictRequest:
    """A predict request that has been checked against its signature.

    `by_row` tells `instances` from `inputs`.
    """

    signature: str
    inputs: dict[str, np.ndarray]
    by_row: bool

    @property
    def rows(self) -> int:
        return len(next(iter(self.inputs.values())))

    def response(self, outputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Returns the outputs in the form in which the inputs came."""
        columns = {
            name: [text.decode() for text in values] if values.dtype == object else values.tolist()
            for name, values in outputs.items()
        }
        key = "predictions" if self.by_row else "outputs"
        if len(columns) == 1:
            return {key: next(iter(columns.values()))}
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return {key: list(rows) if self.by_row else columns}


def parse_request(body: bytes, signature_defs: Mapping[str, Any]) -> PredictRequest:
    """Reads a request against the model's SignatureDefs. Raises `InputError` if it is wrong."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(content, dict) or ("instances" in content) == ("inputs" in content):
        raise InputError('The body must be an object with either "instances" or "inputs".')
    if (signature := content.get("signature_name", "")) == "":  # null is refused, not left out.
        signature = signatures.DEFAULT
    offered = sorted(name for name, known in signature_defs.items() if known.inputs)
    if signature not in offered:
        raise InputError(f"signature_name must be one of {', '.join(offered)}.")
    specs, by_row = signature_defs[signature].inputs, "instances" in content
    names = sorted(specs)
    if by_row:
        rows = _rows(content["instances"], '"instances"')
        if len({_has_names(row, names) for row in rows}) > 1:
            raise InputError('"instances" mixes rows that name their inputs with rows that do not.')
        rows = [_named(row, names) for row in rows]
        columns = {name: [row[name] for row in rows] for name in names}
    else:
        columns = _named(content["inputs"], names)
    if (
        signature == signatures.DEFAULT
        and signatures.BOOLEANS in offered
        and _has_booleans(columns)
    ):
        signature = signatures.BOOLEANS
        specs = signature_defs[signature].inputs
    inputs = {name: _array(name, _rows(columns[name], name), specs[name]) for name in names}
    if len(set(map(len, inputs.values()))) > 1:
        raise InputError("The inputs differ in length. Give each one value for every row.")
    return PredictRequest(signature, inputs, by_row)


def _rows(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list) or not 1 <= len(value) <= signatures.MOST_ROWS:
        raise InputError(f"{name} must be a list of 1 to {signatures.MOST_ROWS:,} rows.")
    return value


def _has_booleans(columns: Mapping[str, Any]) -> bool:
    return any(bool in map(type, _rows(values, name)) for name, values in columns.items())


def _has_names(value: Any, names: Sequence[str]) -> bool:
    return isinstance(value, dict) and (not _is_binary(value) or names == ["b64"])


def _named(value: Any, names: Sequence[str]) -> dict[str, Any]:
    if not _has_names(value, names):
        if len(names) > 1:
            raise InputError(f"The model has several inputs. Name them: {', '.join(names)}.")
        return {names[0]: value}
    if missing := [name for name in names if name not in value]:
        raise InputError(
            f'No value was given for {", ".join(missing)}. A missing value is "" or NaN.'
        )
    if len(value) > len(names):
        raise InputError(f"The model takes only {', '.join(names)}. Leave the rest out.")
    return value


def _array(name: str, values: list[Any], spec: Any) -> np.ndarray:
    shape = [len(values), *(dim.size for dim in spec.tensor_shape.dim[1:])]
    for size in shape[1:]:
        if not all(isinstance(value, list) and len(value) == size for value in values):
            raise InputError(f"Each row of {name} must have the shape {shape[1:]}.")
        values = list(itertools.chain.from_iterable(values))
    if spec.dtype == tf.string.as_datatype_enum:
        return np.array([_bytes(name, value) for value in values], object).reshape(shape)
    if spec.dtype == tf.bool.as_datatype_enum:
        if set(map(type, values)) != {bool}:
            raise InputError(f"Each row of {name} must be true or false, or else all be strings.")
        return np.array(values).reshape(shape)
    if spec.dtype == tf.int64.as_datatype_enum:
        if not all(type(value) is int and -(2**63) <= value < 2**63 for value in values):
            raise InputError(f"Each row of {name} must be 64-bit integers of shape {shape[1:]}.")
        return np.array(values, np.int64).reshape(shape)
    if not set(map(type, values)) <= {int, float}:
        raise InputError(
            f"Each row of {name} must be numbers of shape {shape[1:]}. A missing one is NaN."
        )
    try:
        with np.errstate(over="ignore"):
            return np.array(values, np.float32).reshape(shape)
    except OverflowError:
        raise InputError(f"A whole number in {name} is too large for a float.") from None


def _is_binary(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def _bytes(name: str, value: Any) -> bytes:
    try:
        if isinstance(value, str):
            return value.encode()
        if _is_binary(value):
            text = "".join(value["b64"].split())  # The real server needs no padding either.
            padding = "" if "=" in text else "=" * (-len(text) % 4)
            return base64.b64decode(text + padding, validate=True)
    except ValueError:
        raise InputError(f"A value of {name} is not valid Unicode or Base64.") from None
    raise InputError(f'Each row of {name} must be a string or {{"b64": …}}. A missing one is "".')
