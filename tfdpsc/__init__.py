"""Private models that know what they don't know.

The names in `__all__` are the public interface. They load TensorFlow only when first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfdpsc import runtime
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.models.layers import registration

if TYPE_CHECKING:
    from tfdpsc.api.classifier import Classifier, load
    from tfdpsc.api.fitting import Committee, fit, fit_pate, fit_teachers, tune
    from tfdpsc.components.workflow import Forecast
    from tfdpsc.privacy.report import Privacy
    from tfdpsc.serving.predictions import Predictions

__version__ = "0.1.0"
__all__ = ["InputError", "UnmetError", "fit", "fit_pate", "fit_teachers", "load", "tune"]
__all__ += ["Classifier", "Committee", "Forecast", "Predictions", "Privacy"]

_HOMES = {
    **dict.fromkeys(("Classifier", "load"), "api.classifier"),
    **dict.fromkeys(("Committee", "fit", "fit_pate", "fit_teachers", "tune"), "api.fitting"),
    "Forecast": "components.workflow",
    "Predictions": "serving.predictions",
    "Privacy": "privacy.report",
}

runtime.set_defaults()
registration.register_layers()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfdpsc' has no attribute {name!r}")
    if name != "Privacy":  # A report can be read without Keras.
        runtime.require_tensorflow_backend()
    return getattr(importlib.import_module(f"tfdpsc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
