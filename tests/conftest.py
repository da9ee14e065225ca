import os
import shutil
import signal

import pytest
from support import s3
from support.cli import SHARED, need
from support.runs import TINY, train, write_text

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it


@pytest.fixture(scope="session")
def shared():
    """The reference data beside the checkout."""
    need((SHARED / "data").is_dir(), f"the reference data is not in {SHARED}")
    return SHARED / "data"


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


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("data") / "text.txt")


@pytest.fixture(scope="session")
def run(tmp_path_factory, text):
    """Steps 20 and 40, of a model whose embedding has more than one piece. Not to be changed."""
    out = tmp_path_factory.mktemp("runs") / "run"
    train(out, *TINY, "--vocab", 6000, "--context", 40, "--train", text, "--steps", 40, "--save-every", 20)
    return out


@pytest.fixture
def bucket(monkeypatch):
    """An empty one, and the variables that lead every client to it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.server_variables().items():
        monkeypatch.setenv(name, value)
    made = s3.Bucket()
    yield made
    made.clear()


@pytest.fixture
def proxy(bucket, monkeypatch):
    """Our requests then go through it."""
    with s3.Proxy(bucket.endpoint) as made:
        monkeypatch.setenv("AWS_ENDPOINT_URL", made.variables["AWS_ENDPOINT_URL"])
        yield made
        made.shutdown()
