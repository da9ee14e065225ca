import pytest
from support.runs import TINY, train, write_text


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("data") / "text.txt")


@pytest.fixture(scope="session")
def run(tmp_path_factory, text):
    """Steps 20 and 40, of a model whose embedding has more than one piece. Not to be changed."""
    out = tmp_path_factory.mktemp("runs") / "run"
    train(out, *TINY, "--vocab", 6000, "--context", 40, "--train", text, "--steps", 40, "--save-every", 20)
    return out
