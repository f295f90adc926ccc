"""A released run's calibration holds no counts by class."""

import pytest

from tests.compatibility import runs
from tests.compatibility.test_frozen_runs import assert_predicts_as_released, charges
from tfdpsc.launch.main import main


@pytest.mark.slow
def test_a_target_by_class_is_one_more_release_and_the_first_stays_free(first_release):
    before = charges("arrays")[0]
    same = [flag for flag in runs.arguments("arrays") if not flag.startswith("--target_")]
    assert main([*same, "--target_class_risk=0.9"]) == 3
    assert main([*same, "--target_class_risk=0.9", "--total_epsilon=5"]) == 0
    assert main(runs.arguments("arrays")) == 0
    *kept, (_, added), (_, tested) = charges("arrays")[0]
    assert (kept, added["purpose"], tested["purpose"]) == (before, "calibration", "testing")
    assert_predicts_as_released("arrays")
