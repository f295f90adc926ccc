"""Runs a SavedModel through TensorFlow's C++ session loader, the one that TensorFlow Serving uses.

A script that `validation.isolated` starts. It imports only the standard library, so it starts
quickly and nothing in Python can make up for what an export lacks.

    python c_api.py LIBRARY FOLDER DESCRIPTOR

From that connection it reads pairs of feeds, as serialized TensorProtos, and fetches, both by
tensor name. It answers the loading, and then each pair, with a list of tensors or an error's text.
"""

import ctypes
import os
import sys
from collections.abc import Collection
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from multiprocessing.connection import Connection
from typing import Any

# A dtype's number, a shape, and the values: their bytes, or a list of byte strings.
Tensor = tuple[int, list[int], Any]
_STRING, _STRING_BYTES = 7, 24  # TF_STRING, and sizeof(TF_TString)
_P = c_void_p
_PROTOTYPES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
    **dict.fromkeys(("TF_NewStatus", "TF_NewGraph", "TF_NewSessionOptions"), (_P,)),
    **dict.fromkeys(("TF_GetCode", "TF_TensorType", "TF_NumDims"), (c_int, _P)),
    **dict.fromkeys(("TF_TensorData", "TF_StringGetDataPointer"), (_P, _P)),
    **dict.fromkeys(("TF_TensorByteSize", "TF_StringGetSize"), (c_size_t, _P)),
    **dict.fromkeys(("TF_DeleteTensor", "TF_DeleteBuffer"), (None, _P)),
    "TF_Message": (c_char_p, _P),
    "TF_LoadSessionFromSavedModel": (_P, _P, _P, c_char_p, _P, c_int, _P, _P, _P),
    "TF_GraphOperationByName": (_P, _P, c_char_p),
    "TF_SessionRun": (None, _P, _P, _P, _P, c_int, _P, _P, c_int, _P, c_int, _P, _P),
    "TF_AllocateTensor": (_P, c_int, _P, c_int, c_size_t),
    "TF_NewBufferFromString": (_P, c_char_p, c_size_t),
    "TF_TensorFromProto": (None, _P, _P, _P),
    "TF_Dim": (c_int64, _P, c_int),
}


class _Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


class _Session:
    """Lives as long as its process. That frees the graph."""

    def __init__(self, library: str) -> None:
        self._c = c = ctypes.CDLL(library)
        for name, (result, *arguments) in _PROTOTYPES.items():
            getattr(c, name).restype, getattr(c, name).argtypes = result, arguments
        self._status, self._graph = c.TF_NewStatus(), c.TF_NewGraph()

    def load(self, folder: str) -> list[Tensor] | str:
        options, tags = self._c.TF_NewSessionOptions(), (c_char_p * 1)(b"serve")
        self._session = self._c.TF_LoadSessionFromSavedModel(
            options, None, os.fsencode(folder), tags, 1, self._graph, None, self._status
        )
        return self._error() or []

    def run(self, feeds: dict[str, bytes], fetches: list[str]) -> list[Tensor] | str:
        fed = (c_void_p * len(feeds))(*map(self._parsed, feeds.values()))
        taken = (c_void_p * len(fetches))()
        inputs = self._named(feeds), fed, len(feeds)
        outputs = self._named(fetches), taken, len(fetches)
        self._c.TF_SessionRun(self._session, None, *inputs, *outputs, None, 0, None, self._status)
        answer = self._error() or list(map(self._read, taken))
        for tensor in filter(None, [*fed, *taken]):
            self._c.TF_DeleteTensor(tensor)
        return answer

    def _error(self) -> str:
        has_failed = self._c.TF_GetCode(self._status)
        return self._c.TF_Message(self._status).decode(errors="replace") if has_failed else ""

    def _named(self, names: Collection[str]) -> Any:
        find, pairs = self._c.TF_GraphOperationByName, [name.split(":") for name in names]
        outputs = [_Output(find(self._graph, name.encode()), int(index)) for name, index in pairs]
        return (_Output * len(names))(*outputs)

    def _parsed(self, proto: bytes) -> int:
        tensor = self._c.TF_AllocateTensor(1, None, 0, 4)  # A float, whose place the proto takes.
        buffer = self._c.TF_NewBufferFromString(proto, len(proto))
        self._c.TF_TensorFromProto(buffer, tensor, self._status)
        self._c.TF_DeleteBuffer(buffer)
        return tensor

    def _read(self, tensor: int | None) -> Tensor:
        c = self._c
        shape = [c.TF_Dim(tensor, axis) for axis in range(c.TF_NumDims(tensor))]
        start, size = c.TF_TensorData(tensor) or 0, c.TF_TensorByteSize(tensor)
        if (code := c.TF_TensorType(tensor)) != _STRING:
            return code, shape, ctypes.string_at(start, size)
        places = range(start, start + size, _STRING_BYTES)
        texts = [(c.TF_StringGetDataPointer(place), c.TF_StringGetSize(place)) for place in places]
        return code, shape, [ctypes.string_at(*text) for text in texts]


if __name__ == "__main__":
    session, parent = _Session(sys.argv[1]), Connection(int(sys.argv[3]))
    parent.send(session.load(sys.argv[2]))
    while True:  # Until the parent kills it, or is gone.
        parent.send(session.run(*parent.recv()))
