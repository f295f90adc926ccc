"""A folder's finished model, which later commands use as it is stored."""

import dataclasses
from pathlib import Path
from typing import Any

from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import outputs
from tfdpsc.components.pipelines.run_state import RunState


@dataclasses.dataclass(frozen=True)
class Finished:
    """The stored artifacts, and the settings that they were last published with."""

    state: RunState
    settings: Settings

    @classmethod
    def find(cls, output_dir: Path) -> "Finished | None":
        """Opens the folder's latest model, if a training has finished there."""
        return cls(*outputs.latest(output_dir)) if outputs.has_latest(output_dir) else None

    def continued(self, settings: Settings) -> RunState:
        """Returns the trained models, with the scores that still apply under these settings."""
        same_scores = (settings.scoring, settings.public.public_data) == (
            self.settings.scoring,
            self.settings.public.public_data,
        )
        later: dict[str, Any] = dict.fromkeys(("release", "decision", "test_scores", "evaluation"))
        methods = self.state.methods if same_scores else None
        return dataclasses.replace(self.state, methods=methods, **later)


def changed_training_flags(before: Settings, after: Settings) -> list[str]:
    """Names the settings that differ, of those that a trained model depends on."""
    old, new = _training_flags(before), _training_flags(after)
    return [f"--{name}" for name in new if new[name] != old[name]]


def _training_flags(settings: Settings) -> dict[str, Any]:
    groups = (settings.model, settings.privacy, settings.fractions, settings.recipe, settings.loss)
    flags = {name: value for group in groups for name, value in vars(group).items()}
    method = settings.method
    return flags | {
        "engine": None,
        "epsilon": settings.privacy.target_epsilon,
        "method": method.training,
        "ensemble_size": method.members(settings.loss),
        "ensemble_mode": method.ensemble_mode,
    }
