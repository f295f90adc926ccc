import pytest

from tests.compatibility import runs
from tests.support import read, spends
from tfdpsc.launch.main import main


@pytest.mark.slow
def test_a_released_look_at_a_random_part_is_reused_and_still_named(first_release, caplog):
    assert main([*runs.arguments("public_split"), "--target_coverage=0.4"]) == 0
    assert spends("public_split") == ["training"]
    facts = read("public_split/privacy.json")["public"]
    assert "the calibration split: its records have NO protection" in facts
    assert "a random part of the private data" in caplog.text
