"""TFX-style components, for a launch script to wire by keyword into a `Pipeline`.

The names in `__all__` are the public interface, and are loaded only when first used. The modules
of this package are not public.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfdpsc.components.artifacts import ModelBlessing
    from tfdpsc.components.budget_splitter import BudgetSplitter
    from tfdpsc.components.cache import Artifact
    from tfdpsc.components.calibrator import Calibrator
    from tfdpsc.components.component import Channel, Component
    from tfdpsc.components.evaluator import Evaluator
    from tfdpsc.components.example_gen import ExampleGen
    from tfdpsc.components.pipeline import Pipeline
    from tfdpsc.components.publishing import Pusher
    from tfdpsc.components.run import Job
    from tfdpsc.components.scorer import Scorer
    from tfdpsc.components.trainer import Trainer

__all__ = ["BudgetSplitter", "Calibrator", "Evaluator", "ExampleGen", "Pusher", "Scorer", "Trainer"]
__all__ += ["Artifact", "Channel", "Component", "Job", "ModelBlessing", "Pipeline"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module(f"{__name__}.pipeline")
    modules = (module for key, module in sys.modules.items() if key.startswith(f"{__name__}."))
    return next(vars(module)[name] for module in modules if name in vars(module))


def __dir__() -> list[str]:
    return list(__all__)
