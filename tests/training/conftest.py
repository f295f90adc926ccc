import pytest

from tfdpsc.training.clipping import engines


@pytest.fixture(autouse=True)
def no_compiled_engine():
    """These tests break and watch the making of engines, which an earlier test's would skip."""
    engines._recent.clear()
