"""A target is checked before a spend. A refusal in the middle of one would strand what is paid."""

import pytest

from tests.support import spends, tfdpsc
from tfdpsc.components.trainer import Trainer

pytestmark = pytest.mark.unchecked


@pytest.mark.slow
def test_a_resumed_run_finishes_its_training_whatever_the_target(quick, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    folder = quick["output_dir"]
    assert tfdpsc("run", **quick, target_risk=1e-4) == 3 and spends(folder) == []
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_finished", interrupt)
        assert tfdpsc("run", **quick) == 130 and spends(folder) == ["training"]
    assert tfdpsc("run", **quick, target_risk=1e-4) == 3
    assert (folder / "model.keras").exists()
    assert tfdpsc("evaluate", output_dir=folder, target_coverage=0.8) == 0
    assert spends(folder) == ["training", "calibration"]
