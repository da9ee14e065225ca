import numpy as np
import pytest
from support import cli
from support.package import ckpt, python
from support.runs import TINY, step_file, train, write_text

pytestmark = pytest.mark.package


@pytest.fixture
def run(tmp_path):
    train(tmp_path / "run", *TINY, "--train", write_text(tmp_path / "text"), "--steps", 4, "--save-every", 2)
    return tmp_path / "run"


def test_open_gives_what_the_command_gives(run):
    with ckpt.open(run) as file:
        assert (file.format, file.step, file.metadata["model"]["heads"]) == ("ckpt", 4, 3)
        assert file["lm_head.weight"].shape == (257, 48)
        assert file["wte.weight"].tobytes() == cli.cat(run, "wte.weight")
        assert file.moments("wpe.weight")[1].tobytes() == cli.cat(run, "wpe.weight", "second-moment")
        assert "wte" not in file
    with pytest.raises(ckpt.Error, match="closed"):
        file["wte.weight"]


def test_open_needs_no_torch(run):
    python("-c", "import ckpt, sys; ckpt.open(sys.argv[1])['ln_f.bias']; assert 'torch' not in sys.modules", run)


def test_bf16_comes_as_float32_exactly(shared):
    halves = np.fromfile(shared / "llmc/model_bf16.bin", "<u2", 384 * 64, offset=1024)
    assert np.array_equal(
        ckpt.open(shared / "llmc/model_bf16.bin")["wte"].view("<u4").ravel(), halves.astype("<u4") << 16
    )


def test_damage_is_reported_and_raised_for_its_tensor_alone(run):
    path = step_file(run, 4)
    cli.flip(path, path.read_bytes().index(cli.cat(path, "wpe.weight")))
    assert ckpt.validate(path) == cli.validate(path, code=1)[0]
    report = ckpt.validate(run)
    assert (report["ok"], report["integrity"], [step["ok"] for step in report["steps"]]) == (
        False,
        "damaged",
        [True, False],
    )
    file = ckpt.open(path)
    assert file["wte.weight"].any()
    with pytest.raises(ckpt.Error) as caught:
        file["wpe.weight"]
    assert (caught.value.code, caught.value.name, caught.value.path) == ("DigestMismatch", "wpe.weight", str(path))
    with pytest.warns(ckpt.CheckpointWarning, match="Skipped step 4"):
        assert ckpt.open(run).step == 2
