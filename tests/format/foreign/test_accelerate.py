"""Folders of Accelerate's save_state, and Accelerate loading what comes back."""

import pytest
from support import cli
from support.foreign import files_in
from support.package import ckpt

pytestmark = pytest.mark.frameworks
torch = cli.need_module("torch")
accelerate = cli.need_module("accelerate")

from support.torch_checks import assert_paired, there_and_back  # noqa: E402
from support.torch_models import Net, assert_same, state_of, update  # noqa: E402


class Job:
    """A generator and, if asked, a critic, each with an optimizer and a scheduler."""

    def __init__(self, seed, models=1, **options):
        self.accelerator = accelerate.Accelerator(cpu=True, **options)
        self.parts = []
        for number in range(models):
            model = Net(seed + number, width=6 + number)
            optimizer = torch.optim.AdamW(model.parameters())
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
            self.parts.append(self.accelerator.prepare(model, optimizer, scheduler))

    def train(self):
        for model, optimizer, scheduler in self.parts:
            update(model, optimizer.optimizer)
            scheduler.scheduler.step()
        return self

    def state(self):
        return [(state_of(model, one.optimizer), schedule.state_dict()) for model, one, schedule in self.parts]


@pytest.mark.parametrize("models", [1, 2])
@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_accelerate_goes_on_to_the_same_bits_from_what_comes_back(tmp_path, models, safe):
    job, folder = Job(0, models).train(), tmp_path / "state"
    job.accelerator.save_state(folder, safe_serialization=safe)
    [report] = cli.validate(folder)
    assert (report["ok"], report["format"]) == (True, "accelerate")
    assert len(cli.inspect(folder)["optimizers"]) == models
    back = there_and_back(folder, "hf")
    assert files_in(back).keys() == files_in(folder).keys()
    assert cli.features(tmp_path / "state.ckpt") == 8, "the required feature"
    again = Job(5, models)
    again.accelerator.load_state(back)
    assert_same(again.train().state(), job.train().state())


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_each_model_loads_with_its_own_optimizer(tmp_path, safe):
    job = Job(0, models=2).train()
    job.accelerator.save_state(tmp_path, safe_serialization=safe)
    for number, name in enumerate(["", "model_1"]):
        model = Net(9, width=6 + number)
        optimizer = torch.optim.AdamW(model.parameters())
        ckpt.load(tmp_path, model, optimizer, object=name)
        assert_same(state_of(model, optimizer), job.state()[number][0])


def test_an_export_has_one_model(tmp_path):
    job = Job(0, models=2).train()
    job.accelerator.save_state(tmp_path / "state")
    for (saved, _, _), flags in zip(job.parts, [["--weights-only"], ["--object", "model_1"]], strict=True):
        cli.ckpt("convert", tmp_path / "state", tmp_path / "a.safetensors", "--force", *flags)
        model = Net(9, width=saved.a.in_features)
        ckpt.load(tmp_path / "a.safetensors", model)
        assert_same(model.state_dict(), saved.state_dict())


def test_moments_land_on_their_parameters_where_the_order_is_stored(tmp_path):
    job = Job(0).train()
    job.accelerator.save_state(tmp_path, safe_serialization=False)
    assert_paired(tmp_path, job.parts[0][0], job.parts[0][1].optimizer)


def test_a_project_means_its_newest_whole_checkpoint(tmp_path):
    naming = accelerate.utils.ProjectConfiguration(project_dir=tmp_path, automatic_checkpoint_naming=True)
    job, states = Job(0, project_config=naming), []
    for _ in range(11):
        job.train().accelerator.save_state()
        states.append(job.state()[0][0]["model"])
    folder, model = tmp_path / "checkpoints", Net(9)
    ckpt.load(folder, model)
    assert_same(dict(model.state_dict()), states[10])
    cli.flip(folder / "checkpoint_10/optimizer.bin", 200)
    with pytest.warns(ckpt.CheckpointWarning, match="checkpoint_10"):
        ckpt.load(folder, model)
    assert_same(dict(model.state_dict()), states[9])
