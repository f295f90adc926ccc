"""Decision rules, from the flags to the served model."""

import numpy as np

from tests.support import read, tfdpsc
from tfdpsc.components.pipelines import outputs
from tfdpsc.serving.predictions import PushedModel


def served_as_reported(out):
    """Returns the test split's outcomes, after comparing them with the pushed model's."""
    state, _ = outputs.latest(out)
    found = state.decision.apply(state.test_scores)
    served = PushedModel(out / "serving").predict(state.examples.split("test").take(found.rows))
    assert np.array_equal(served.prediction, found.prediction)
    assert np.array_equal(served.accepted, served.score <= read(out / "summary.json")["threshold"])
    assert np.allclose(served.probabilities, found.probabilities, atol=1e-5)
    return found


def test_the_report_sees_what_is_served(quick):
    assert tfdpsc("run", **quick, target_risk=0.45) == 0
    assert served_as_reported(quick["output_dir"]).accepted.any()
    assert read(quick["output_dir"] / "privacy.json")["selection"]["certificates"] == [
        {"kind": "risk", "class": None, "subgroup": None, "bound": 0.45}
    ]
