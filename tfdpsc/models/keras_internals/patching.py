"""Swaps layers' methods for the length of one trace."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

# For a class and the name of a method, what to run instead. It takes the layer first.
Replacements = Mapping[tuple[type, str], Callable[..., Any]]


@contextlib.contextmanager
def rewired(model: keras.Model, replacements: Replacements) -> Iterator[None]:
    """Inside, layers of exactly these classes run the replacements. Subclasses are left alone."""
    swaps = [
        (vars(layer), method, replacement.__get__(layer))
        for layer in model._flatten_layers()
        for (cls, method), replacement in replacements.items()
        if type(layer) is cls and method not in vars(layer)
    ]
    try:
        for attributes, method, replacement in swaps:
            attributes[method] = replacement
        yield
    finally:
        for attributes, method, _ in swaps:
            attributes.pop(method, None)
