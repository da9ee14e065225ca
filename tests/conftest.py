import pytest
from support.cli import SHARED, need


@pytest.fixture(scope="session")
def shared():
    """The reference data beside the checkout."""
    need((SHARED / "data").is_dir(), f"the reference data is not in {SHARED}")
    return SHARED / "data"
