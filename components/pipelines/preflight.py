"""What is tried, and what is said, before a run spends anything."""

from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import calibration
from tfdpsc.components.pipelines.run_state import RunState


def check(runner: Runner, state: RunState, model: ModelSource | None, settings: Settings) -> None:
    """Refuses what cannot succeed. `model` is None where the training is finished."""
    if state.release is not None and not runner.is_cached(state.release):
        calibration.require_certifiable(runner, state, settings)
