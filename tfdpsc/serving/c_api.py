"""Runs a SavedModel through TensorFlow's C++ session loader, the one that TensorFlow Serving uses.

A script that `isolated_session.py` starts. It imports neither tfdpsc nor Python's TensorFlow,
so it starts quickly and nothing in Python can make up for what an export lacks.

    python c_api.py LIBRARY FOLDER

It reads pickled (feeds, fetches) pairs, both by tensor name. It answers the loading, and then each
pair, with a pickled list of arrays or with an error's text.
"""

import ctypes
import io
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, cast

import numpy as np

_STRING = 7
_STRING_BYTES = 24  # sizeof(TF_TString)
_TYPES: dict[int, np.dtype] = {
    1: np.dtype("float32"),
    2: np.dtype("float64"),
    3: np.dtype("int32"),
    _STRING: np.dtype(object),
    9: np.dtype("int64"),
    10: np.dtype("bool"),
}
_P = c_void_p
_PROTOTYPES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
    "TF_NewStatus": (_P,),
    "TF_GetCode": (c_int, _P),
    "TF_Message": (c_char_p, _P),
    "TF_NewGraph": (_P,),
    "TF_NewSessionOptions": (_P,),
    "TF_LoadSessionFromSavedModel": (_P, _P, _P, c_char_p, _P, c_int, _P, _P, _P),
    "TF_GraphOperationByName": (_P, _P, c_char_p),
    "TF_SessionRun": (None, _P, _P, _P, _P, c_int, _P, _P, c_int, _P, c_int, _P, _P),
    "TF_AllocateTensor": (_P, c_int, _P, c_int, c_size_t),
    "TF_DeleteTensor": (None, _P),
    "TF_TensorData": (_P, _P),
    "TF_TensorType": (c_int, _P),
    "TF_NumDims": (c_int, _P),
    "TF_Dim": (c_int64, _P, c_int),
    "TF_StringInit": (None, _P),
    "TF_StringCopy": (None, _P, c_char_p, c_size_t),
    "TF_StringGetDataPointer": (_P, _P),
    "TF_StringGetSize": (c_size_t, _P),
}


class _Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


class _Session:
    """Lives as long as its process, which frees the graph and any long input strings."""

    def __init__(self, library: str, folder: str) -> None:
        self._c = c = ctypes.CDLL(library)
        for name, (result, *arguments) in _PROTOTYPES.items():
            getattr(c, name).restype, getattr(c, name).argtypes = result, arguments
        self._status, self._graph = c.TF_NewStatus(), c.TF_NewGraph()
        options, tags = c.TF_NewSessionOptions(), (c_char_p * 1)(b"serve")
        self._session = c.TF_LoadSessionFromSavedModel(
            options, None, os.fsencode(folder), tags, 1, self._graph, None, self._status
        )
        self._check()

    def run(self, feeds: Mapping[str, np.ndarray], fetches: Sequence[str]) -> list[np.ndarray]:
        fed = (c_void_p * len(feeds))(*map(self._tensor, feeds.values()))
        taken = (c_void_p * len(fetches))()
        inputs = self._named(list(feeds)), fed, len(feeds)
        outputs = self._named(fetches), taken, len(fetches)
        try:
            self._c.TF_SessionRun(
                self._session, None, *inputs, *outputs, None, 0, None, self._status
            )
            self._check()
            return [self._array(tensor or 0) for tensor in taken]
        finally:
            for tensor in filter(None, [*fed, *taken]):
                self._c.TF_DeleteTensor(tensor)

    def _check(self) -> None:
        if self._c.TF_GetCode(self._status):
            raise RuntimeError(self._c.TF_Message(self._status).decode(errors="replace"))

    def _named(self, names: Sequence[str]) -> Any:
        outputs = (_Output * len(names))()
        for output, name in zip(outputs, names, strict=True):
            operation, _, index = name.partition(":")
            output.operation = self._c.TF_GraphOperationByName(self._graph, operation.encode())
            output.index = int(index or 0)
            if not output.operation:
                raise RuntimeError(f"The graph has no tensor {name}.")
        return outputs

    def _tensor(self, values: np.ndarray) -> int:
        code = next(code for code, dtype in _TYPES.items() if dtype == values.dtype)
        size = values.size * _STRING_BYTES if code == _STRING else values.nbytes
        shape = (c_int64 * values.ndim)(*values.shape)
        tensor = self._c.TF_AllocateTensor(code, shape, values.ndim, size)
        start = self._c.TF_TensorData(tensor)
        if code == _STRING:
            for index, text in enumerate(values.flat):
                content = text.encode() if isinstance(text, str) else text
                self._c.TF_StringInit(start + index * _STRING_BYTES)
                self._c.TF_StringCopy(start + index * _STRING_BYTES, content, len(content))
        elif size:
            ctypes.memmove(start, values.tobytes(), size)
        return tensor

    def _array(self, tensor: int) -> np.ndarray:
        c = self._c
        shape = [c.TF_Dim(tensor, axis) for axis in range(c.TF_NumDims(tensor))]
        code, start = c.TF_TensorType(tensor), c.TF_TensorData(tensor)
        if code not in _TYPES:
            raise RuntimeError(f"An output has the unexpected type number {code}.")
        values = np.empty(shape, _TYPES[code])
        if code == _STRING:
            for index in range(values.size):
                text = start + index * _STRING_BYTES
                content = c.TF_StringGetDataPointer(text), c.TF_StringGetSize(text)
                values.flat[index] = ctypes.string_at(*content)
        elif values.size:
            ctypes.memmove(values.ctypes.data, start, values.nbytes)
        return values


def _main(library: str, folder: str) -> None:
    # Whatever the runtime prints must not get among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def answer(content: list[np.ndarray] | str) -> None:
        pickle.dump(content, answers)
        answers.flush()

    try:
        session = _Session(library, folder)
    except RuntimeError as error:
        answer(str(error))
        return
    answer([])
    while cast(io.BufferedReader, sys.stdin.buffer).peek(1):
        try:
            answer(session.run(*pickle.load(sys.stdin.buffer)))
        except RuntimeError as error:
            answer(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
