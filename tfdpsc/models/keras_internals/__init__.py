"""The only code that reaches into private parts of Keras and TensorFlow.

Each private name is used in one file here, so a new release of either is met in one place.
"""

from tfdpsc.models.keras_internals.layers import layers_in

__all__ = ["layers_in"]
