import shutil

import pytest


@pytest.fixture
def sample(shared, tmp_path):
    """Makes a copy of a reference sample that the test may damage."""

    def copy(name):
        original = shared / "foreign" / name
        target = tmp_path / original.name
        if not original.is_dir():
            return shutil.copyfile(original, target)
        shutil.copytree(original, target, copy_function=shutil.copyfile)
        target.chmod(0o755)
        return target

    return copy
