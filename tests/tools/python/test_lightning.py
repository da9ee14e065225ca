"""Lightning with ckpt beside Lightning alone: each option of docs/lightning.md, with real kills."""

import contextlib
import dataclasses
import datetime
import functools
import multiprocessing
import os
import signal

import pytest
from support import cli
from support.jobs import launched, refusal
from support.package import ckpt
from support.runs import step_file, steps

torch = cli.need_module("torch")
lightning = cli.need_module("lightning")
import torchmetrics  # noqa: E402
from ckpt.lightning import CheckpointIO, Resume  # noqa: E402
from lightning.pytorch import callbacks  # noqa: E402
from lightning.pytorch.utilities import CombinedLoader  # noqa: E402
from support.frameworks import Noisy, Stream, assert_survives, bits, die, network, seed_all  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]
slow = pytest.mark.slow

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
KILLS = (3, 5, 8, 14)  # in batches, of which an epoch has five


def shuffled(size=20, **options):
    return DataLoader(Noisy(size), 4, shuffle=True, **options)


class Task(lightning.LightningModule):
    kill, batches = None, 0

    def __init__(self, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.mean = network(), torchmetrics.MeanMetric()

    def train_dataloader(self):
        return shuffled()

    def val_dataloader(self):
        return DataLoader(Noisy(8), 4)

    def loss(self, batch):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        return sum((self.net(part) - part[:, :1]).square().mean() for part in parts if part is not None)

    def on_train_epoch_start(self):
        self.weight = 1 + self.current_epoch / 4  # in no checkpoint
        torch.rand(1)

    def on_train_batch_start(self, batch, index):
        self.batches += 1
        if self.trainer.fit_loop.total_batch_idx == self.kill and self.global_rank == self.trainer.world_size - 1:
            self.end()

    end = staticmethod(die)

    def training_step(self, batch):
        loss = self.loss(batch) * self.weight
        self.mean(loss)
        self.log("loss", loss, on_epoch=True, batch_size=4)
        self.log("mean", self.mean, on_epoch=True, on_step=False)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)
        self.log("score", abs(self.global_step - 7.4))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([one for one in self.parameters() if one.requires_grad], self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


def task_with(**methods):
    return type("Task", (Task,), methods)


def trainer_of(ours, folder, *, extra=list, resume=None, **options):
    chosen = [*extra(), *([Resume(folder / "run", **{"save_every": 1} if resume is None else resume)] if ours else [])]
    if torch.distributed.is_initialized():
        options |= {"devices": torch.distributed.get_world_size(), "strategy": "ddp"}
    options = {"max_epochs": 4, "logger": False, "default_root_dir": folder} | QUIET | options
    return lightning.Trainer(callbacks=chosen, **options)


def files_of(trainer):
    """What ModelCheckpoint has kept, as a user would read it."""
    read = functools.partial(lightning.pytorch.plugins.TorchCheckpointIO().load_checkpoint, weights_only=False)
    trainer.strategy.barrier()
    found = []
    for callback in trainer.checkpoint_callbacks:
        files = {name: read(f"{callback.dirpath}/{name}") for name in sorted(os.listdir(callback.dirpath))}
        keys = ("epoch", "global_step", "state_dict", "hyper_parameters")
        found.append({name: [one[key] for key in keys] + ["optimizer_states" in one] for name, one in files.items()})
        found.append(os.path.basename(callback.best_model_path))
    return found


def script(ours, folder, kill, task=Task, **options):
    seed_all(0)
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        module, trainer = task(), trainer_of(ours, folder, **options)
    module.kill = kill
    trainer.fit(module)
    optimizers = [optimizer.state_dict() for optimizer in trainer.optimizers]
    numbers = [trainer.global_step, trainer.current_epoch, dict(trainer.callback_metrics)]
    return module.batches, bits([module.state_dict(), optimizers, numbers, files_of(trainer)])


def checkpoints(**options):
    return {"extra": lambda: [callbacks.ModelCheckpoint(**options)], "resume": {}}


def on_plateau(self, interval):
    optimizer = torch.optim.AdamW(self.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
    monitor = "loss_epoch" if interval == "epoch" else "loss_step"
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": monitor, "interval": interval}}


class TwoOptimizers(Task):
    def __init__(self, rate=0.05):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[0].parameters()), torch.optim.SGD(self.net[3].parameters(), 0.1, 0.9)]


class CarryingOver(TwoOptimizers):
    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers() if self.trainer.fit_loop.total_batch_idx % 2 else ():
            optimizer.step()
            optimizer.zero_grad()


class Drawing(Task):
    def __init__(self, rate=0.05):
        super().__init__()
        self.noise = torch.Generator().manual_seed(1)

    def collate(self, rows):
        return torch.stack(rows) + torch.rand((), generator=self.noise)

    def train_dataloader(self):
        rows = torch.utils.data.Subset(Noisy(99), (torch.randperm(30)[:20] + self.current_epoch).tolist())
        return DataLoader(rows, 4, shuffle=True, collate_fn=self.collate)

    def on_train_epoch_start(self):
        self.weight = 1 + torch.rand(())


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


def combined(mode):
    return {"task": task_with(train_dataloader=lambda _: CombinedLoader({"a": shuffled(), "b": shuffled(8)}, mode))}


def with_workers(**options):
    loaders = {"train_dataloader": lambda _: shuffled(num_workers=2, **options)}
    return task_with(**loaders, val_dataloader=lambda _: DataLoader(Noisy(8), 4, num_workers=1, **options))


def stateful(_):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Noisy(), 4, shuffle=True)


def shrinking(self, *_):
    with torch.no_grad():
        self.net[0].weight *= 0.99


OPTIONS = {
    "save_every": {},
    "each epoch": {"resume": {}, "logger": True, "enable_progress_bar": True},
    "save_top_k": checkpoints(monitor="score", save_top_k=2, save_last=True),
    "one filename": checkpoints(monitor="val_loss", save_top_k=3, filename="best") | {"val_check_interval": 1},
    "every_n_train_steps": checkpoints(every_n_train_steps=2, save_top_k=-1, save_last="link"),
    "every_n_epochs": checkpoints(every_n_epochs=2, save_on_train_epoch_end=False, dirpath=None),
    "train_time_interval": checkpoints(train_time_interval=datetime.timedelta(microseconds=1)),
    "save_weights_only": checkpoints(save_weights_only=True, monitor="loss_epoch", mode="max"),
    "a hook changes the weights": checkpoints(every_n_train_steps=2)
    | {
        "task": task_with(
            on_train_batch_end=shrinking,
            on_train_epoch_start=lambda self: Task.on_train_epoch_start(self) or shrinking(self),
        )
    },
    "dirpath": {
        "extra": lambda: [callbacks.ModelCheckpoint("kept", "only", save_last=True, enable_version_counter=False)]
    },
    "min_epochs": {"extra": lambda: [callbacks.EarlyStopping("score", patience=0, mode="max")], "min_epochs": 3},
    "enable_checkpointing": {"enable_checkpointing": False},
    "max_steps": {"max_steps": 17, "max_epochs": -1},
    "accumulate_grad_batches": {"accumulate_grad_batches": 2, "val_check_interval": 3},
    "accumulation scheduler": {"extra": lambda: [callbacks.GradientAccumulationScheduler({1: 2})]},
    "val_check_interval": {"val_check_interval": 3, "check_val_every_n_epoch": None},
    "check_val_every_n_epoch": {"check_val_every_n_epoch": 2},
    "reload_dataloaders_every_n_epochs": {"reload_dataloaders_every_n_epochs": 1},
    "limit_train_batches": {"limit_train_batches": 3, "max_epochs": 6, "task": with_workers(persistent_workers=True)},
    "hooks that draw": {"task": Drawing, "reload_dataloaders_every_n_epochs": 2},
    "gradients are carried over": {"task": CarryingOver, "limit_val_batches": 0, "resume": {}},
    "workers": {"task": with_workers()},
    "precision": {"precision": "bf16-mixed", "gradient_clip_val": 0.5},
    "plateau by epoch": {"task": task_with(configure_optimizers=lambda self: on_plateau(self, "epoch"))},
    "plateau by step": {
        "task": task_with(configure_optimizers=lambda self: on_plateau(self, "step")),
        "val_check_interval": 1,
    },
    "manual optimization": {"task": TwoOptimizers},
    "EarlyStopping": {"extra": lambda: [callbacks.EarlyStopping("score", patience=2)], "max_epochs": 9},
    "WeightAveraging": {"extra": lambda: [callbacks.WeightAveraging()]},
    "StochasticWeightAveraging": {"extra": lambda: [callbacks.StochasticWeightAveraging(0.01, 2, 2)]},
    "BaseFinetuning": {"extra": lambda: [Unfreezing()]},
    "max_size_cycle": combined("max_size_cycle"),
    "max_size": combined("max_size"),
    "min_size": combined("min_size") | {"max_epochs": 9},
    "stream": {"task": task_with(train_dataloader=lambda _: DataLoader(Stream(Noisy()), 4))},
    "StatefulDataLoader": {
        "task": task_with(train_dataloader=stateful, val_dataloader=lambda _: DataLoader(torch.ones(2, 4)))
    },
}
QUICK = ("save_every", "save_top_k")


@pytest.mark.parametrize("option", [pytest.param(name, marks=() if name in QUICK else slow) for name in OPTIONS])
def test_a_killed_fit_ends_as_lightnings_whole_one(tmp_path, option):
    if option == "StatefulDataLoader":
        cli.need_module("torchdata.stateful_dataloader")
    assert_survives(functools.partial(script, **OPTIONS[option]), tmp_path, KILLS)
    assert all(ckpt.validate(path)["integrity"] == "verified" for path in (tmp_path / "ours").rglob("*.ckpt"))


@slow
@pytest.mark.parametrize("option", ["save_every", "save_top_k"])
def test_so_does_one_of_two_ranks(tmp_path, option):
    task = task_with(train_dataloader=lambda _: shuffled(40))
    assert_survives(functools.partial(script, **OPTIONS[option], task=task), tmp_path, (3, 8), 2)


def tuned_twice(ours, folder, kill):
    seed_all(0)
    module, trainer = Task(), trainer_of(ours, folder, max_epochs=2)
    module.weight = 1
    lightning.pytorch.tuner.Tuner(trainer).lr_find(module, attr_name="rate", num_training=20, early_stop_threshold=None)
    module.batches = 0
    trainer.fit(module)
    module.kill, trainer.fit_loop.max_epochs = kill, 4
    trainer.fit(module)
    return module.batches, bits([module.state_dict(), trainer.global_step])


@slow
def test_so_does_a_script_that_tunes_and_then_fits_twice(tmp_path):
    assert_survives(tuned_twice, tmp_path, (13,))


def terminated(folder, batch):
    task = task_with(end=staticmethod(lambda: os.kill(os.getpid(), signal.SIGTERM)))
    with pytest.raises(lightning.pytorch.utilities.exceptions.SIGTERMException):
        script(True, folder, batch, task, resume={"keep": None})
    return steps(folder / "run")


@slow
@pytest.mark.parametrize("size", [1, 2])
def test_sigterm_to_any_rank_saves_the_step(tmp_path, size):
    assert [launched(size, terminated, tmp_path / "ours", batch)[-1] for batch in (1, 4, 6)] == [2, 5, 7]
    whole = functools.partial(script, resume={})
    assert launched(size, whole, True, tmp_path / "ours", None)[1] == launched(size, whole, False, tmp_path, None)[1]


def test_a_file_of_model_checkpoint_is_its_step_and_a_resume_makes_a_missing_one(tmp_path):
    options = checkpoints(monitor="score", mode="max", save_last=True)
    expected = script(True, tmp_path, None, **options)[1]
    best = tmp_path / "checkpoints/epoch=3-step=20.ckpt"
    assert best.samefile(step_file(tmp_path / "run", 20)) and steps(tmp_path / "run") == [15, 20]
    best.unlink()
    (tmp_path / "run/.applied").write_text("15")  # as after a kill just after the step's commit
    assert script(True, tmp_path, None, **options) == (0, expected)


def test_a_damaged_step_is_passed_over(tmp_path):
    expected = script(True, tmp_path, None, resume={}, enable_checkpointing=False)[1]
    cli.flip(step_file(tmp_path / "run", 20), -1)
    with pytest.warns(ckpt.CheckpointWarning, match="Skipped step 20"):
        assert script(True, tmp_path, None, resume={}, enable_checkpointing=False) == (5, expected)


def test_a_logged_nan_leaves_a_step_healthy_and_a_diverged_step_replaces_no_file(tmp_path):
    def training_step(self, batch):
        self.log("odd", float("nan"), on_epoch=True)
        return self.loss(batch) * (1 if self.current_epoch < 2 else float("nan"))

    script(True, tmp_path, None, task_with(training_step=training_step), **checkpoints(save_last=True))
    assert [step for step in ckpt.steps(tmp_path / "run") if step.health == "healthy"] == [5, 10]
    assert ckpt.load(tmp_path / "checkpoints/last.ckpt")["global_step"] == 10
    assert ckpt.validate(tmp_path / "checkpoints/epoch=1-step=10.ckpt")["ok"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"task": functools.partial(Task, 0.5)}, "lr of group 0 was 0.05 and is 0.5"),
        ({"task": task_with(train_dataloader=lambda _: shuffled(24))}, "another order"),
        ({"task": task_with(train_dataloader=lambda _: shuffled(num_workers=2, in_order=False))}, "in_order"),
        ({"extra": lambda: [callbacks.LearningRateFinder()]}, "Tuner"),
        ({"extra": lambda: [callbacks.ModelPruning("l1_unstructured")]}, "masks"),
    ],
)
def test_another_training_in_the_same_folder_is_refused(tmp_path, change, words):
    script(True, tmp_path, None, max_epochs=1)
    assert words in refusal(script, True, tmp_path, None, **change).message
    assert script(True, tmp_path, None, max_epochs=2)[0] == 5


def test_a_strategy_that_saves_by_itself_is_refused(tmp_path):
    trainer = lightning.Trainer(strategy=lightning.pytorch.strategies.ModelParallelStrategy(), **QUIET)
    assert "ModelParallelStrategy" in refusal(Resume(tmp_path).setup, trainer, Task(), "fit").message


def from_usual(ours, folder, kill, start):
    seed_all(0)
    module, trainer = Task(), trainer_of(ours, folder)
    module.kill = kill
    trainer.fit(module, ckpt_path=start)
    return module.batches, bits([module.state_dict(), trainer.global_step])


@slow
def test_ckpt_path_names_the_start_of_a_run_without_steps(tmp_path):
    script(False, tmp_path / "first", None, max_epochs=1)
    assert_survives(functools.partial(from_usual, start=next(tmp_path.glob("first/*/*.ckpt"))), tmp_path, (8, 12))


@dataclasses.dataclass
class Sizes:
    width: int


class Configured(Task):
    def __init__(self, config, net, sizes):
        super(Task, self).__init__()
        self.save_hyperparameters()
        self.hparams.rate, self.net, self.mean = config.optimizer.rate, net, torchmetrics.MeanMetric()


class OfOneConfig(Task):
    def __init__(self, config):
        super(Task, self).__init__()
        self.save_hyperparameters(config)
        self.net, self.mean = network(), torchmetrics.MeanMetric()


def test_a_task_is_rebuilt_from_a_file_with_hydras_config(tmp_path):
    hydra = cli.need_module("hydra")
    (tmp_path / "config.yaml").write_text("rate: 0.1\noptimizer:\n  rate: ${rate}\nbetas: [1, 2]\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        config = hydra.compose("config", ["rate=0.25"])
    for name, task, given in (
        ("one", OfOneConfig(config), {}),
        ("several", Configured(config, network(), Sizes(3)), {"net": network()}),
    ):
        trainer = trainer_of(True, tmp_path / name, max_epochs=1)
        trainer.fit(task)
        path = trainer.checkpoint_callback.best_model_path
        rebuilt = type(task).load_from_checkpoint(path, map_location="cpu", **given)
        assert bits(rebuilt.state_dict()) == bits(task.state_dict())
        assert {**rebuilt.hparams, "net": 0} == {**task.hparams, "net": 0}
        assert type(rebuilt.hparams) is type(task.hparams)
        assert trainer.validate(task, ckpt_path="best", verbose=False)
    assert ckpt.load(path)["hyper_parameters"]["sizes"] == {"width": 3} and rebuilt.hparams.config.betas == [1, 2]
    with pytest.warns(ckpt.CheckpointWarning, match="could not hold net"), pytest.raises(TypeError, match="net"):
        Configured.load_from_checkpoint(path)


def test_the_plugin_alone_writes_verified_files_and_reads_lightnings_own(tmp_path):
    script(False, tmp_path / "usual", None, max_epochs=1)
    [start] = (tmp_path / "usual/checkpoints").iterdir()
    trainer = trainer_of(False, tmp_path, max_epochs=2, plugins=[CheckpointIO()])
    trainer.fit(task := Task(), ckpt_path=start)
    path = trainer.checkpoint_callback.best_model_path
    assert (task.batches, ckpt.validate(path)["integrity"]) == (5, "verified")
    cli.flip(tmp_path / path, -2000)
    with pytest.raises(ckpt.Error):
        trainer_of(False, tmp_path, plugins=[CheckpointIO()]).fit(Task(), ckpt_path=path)


def test_the_plugin_keeps_the_last_healthy_file_once_the_task_diverges(tmp_path):
    task = task_with(
        training_step=lambda self, batch: self.loss(batch) * (1 if self.current_epoch < 2 else float("nan"))
    )
    trainer_of(False, tmp_path, plugins=[CheckpointIO()]).fit(task())
    kept = {path.stem: ckpt.validate(path)["ok"] for path in (tmp_path / "checkpoints").iterdir()}
    assert kept == {"epoch=1-step=10": True, "epoch=3-step=20": False}

    one_name = callbacks.ModelCheckpoint(tmp_path, "only", enable_version_counter=False)
    with pytest.raises(ckpt.Error, match="NonFinite"):
        trainer_of(False, tmp_path, plugins=[CheckpointIO()], extra=lambda: [one_name]).fit(task())
    assert ckpt.validate(tmp_path / "only.ckpt")["ok"] and ckpt.load(tmp_path / "only.ckpt")["epoch"] == 1


def with_fabric(ours, folder, kill):
    size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    fabric = lightning.Fabric(accelerator="cpu", devices=size, plugins=[CheckpointIO()] if ours else [])
    fabric.launch()
    seed_all(0)
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.05))
    loader = fabric.setup_dataloaders(shuffled(20 * size))
    step = first = 0
    if ours:
        run, loader = ckpt.Run(folder), ckpt.ResumableLoader(loader)
        step = first = run.resume(model, optimizer, loader=loader)
    for _ in range(loader.epoch if ours else 0, 3):
        for batch in loader:
            die() if step == kill else None
            fabric.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            run.save(step, model, optimizer, loader=loader) if ours else None
    run.close() if ours else None
    fabric.save(folder / "end.ckpt", {"model": model, "optimizer": optimizer, "step": step})
    rest = fabric.load(folder / "end.ckpt", {"model": (fresh := network()), "optimizer": optimizer})
    assert not ours or list(ckpt.open(folder))[:4] == list(fresh.state_dict())
    return step - first, bits([fresh.state_dict(), rest])


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=slow)])
def test_fabric_saves_through_the_plugin_and_resumes_through_a_run(tmp_path, size):
    assert_survives(with_fabric, tmp_path, (5, 8), size)
    assert ckpt.validate(tmp_path / "ours/end.ckpt")["integrity"] == "verified"


def test_moments_belong_to_the_trained_weights_and_not_to_their_average(tmp_path):
    for ours in (False, True):
        script(ours, tmp_path / str(ours), None, max_epochs=1, **OPTIONS["WeightAveraging"])
        with ckpt.open(next(tmp_path.glob(f"{ours}/checkpoints/*"))) as file:
            trained = [name for name in file if file.info(name).role == "trainable"]
        assert trained == [f"current_model_state.net.{layer}.{end}" for layer in (0, 3) for end in ("weight", "bias")]


def with_another_plugin(ours, folder, kill):
    return script(ours, folder, kill, plugins=[lightning.pytorch.plugins.AsyncCheckpointIO()])


@slow
def test_another_plugin_keeps_writing_model_checkpoints_files(tmp_path):
    assert_survives(with_another_plugin, tmp_path, (8,))
    assert ckpt.validate(next(tmp_path.glob("ours/checkpoints/*")))["format"] == "torch-zip"


def fail():
    raise ZeroDivisionError


@slow
def test_a_file_that_is_saved_on_an_exception_is_there_and_the_run_goes_on(tmp_path):
    options = checkpoints(save_on_exception=True)
    with pytest.raises(ZeroDivisionError):
        script(True, tmp_path, 7, task_with(end=staticmethod(fail)), **options)
    os.rename(tmp_path / "checkpoints/epoch=1-step=7.ckpt", tmp_path / "failed.ckpt")
    assert ckpt.validate(tmp_path / "failed.ckpt")["ok"]
    assert script(True, tmp_path, None, **options) == (15, script(False, tmp_path / "plain", None, **options)[1])


def forking(ours, folder, kill):
    class Forking(lightning.pytorch.strategies.DDPStrategy):
        def setup_distributed(self):  # through a file, where Lightning would listen on every interface
            torch.distributed.init_process_group("gloo", f"file://{store}", rank=self.local_rank, world_size=2)
            super().setup_distributed()

    store = folder.parent / f"store-{os.getpid()}"
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    lightning.seed_everything(0)
    task = task_with(train_dataloader=lambda _: shuffled(40))()
    task.kill, trainer = kill, trainer_of(ours, folder, devices=2, strategy=Forking(start_method="fork"), max_epochs=2)
    with contextlib.suppress(torch.multiprocessing.ProcessExitedException):
        trainer.fit(task)
    return bits(task.state_dict())


@slow
def test_so_does_a_fit_that_forks_its_ranks(tmp_path):
    expected = launched(1, forking, False, tmp_path / "plain", None)
    assert launched(1, forking, True, tmp_path, 7) != expected and steps(tmp_path / "run")[-1] >= 5
    assert launched(1, forking, True, tmp_path, None) == expected


@slow
def test_so_does_one_of_three_ranks_whose_sums_depend_on_the_buckets(tmp_path):
    task = task_with(train_dataloader=lambda _: shuffled(60))
    assert_survives(functools.partial(script, task=task), tmp_path, (1, 5, 8), 3)


def in_a_new_folder(ours, folder, kill):
    """As under Hydra."""
    place = folder / f"start{os.getpid()}"
    return script(ours, folder, kill, **checkpoints(dirpath=place, monitor="score", save_top_k=2, save_last=True))


@slow
def test_the_best_files_come_along_to_a_new_dirpath(tmp_path):
    assert_survives(in_a_new_folder, tmp_path, (8, 17))


def test_other_hyperparameters_need_leave(tmp_path):
    def fit(epochs, **options):
        task = Task()
        task.hparams.update(options.pop("hparams"), max_epochs=epochs, name=f"start {epochs}")
        trainer_of(True, tmp_path, max_epochs=epochs, resume=options).fit(task)
        return task.batches

    assert fit(1, hparams={"net": {"drop": 0.1}}) == fit(2, hparams={"net": {"drop": 0.1}}) == 5
    assert "hparams.net.drop was 0.1 and is 0.5" in refusal(fit, 3, hparams={"net": {"drop": 0.5}}).message
    assert fit(3, hparams={"net": {"drop": 0.5}}, allow_change=True) == 5


def in_two_stages(ours, folder, kill):
    seed_all(0)
    best = callbacks.ModelCheckpoint(folder / "kept", "best", monitor="score", mode="max", enable_version_counter=False)
    module, trainer = Task(), trainer_of(ours, folder, max_epochs=1, extra=lambda: [best])
    trainer.fit(module)
    module.kill, trainer.fit_loop.max_epochs = kill, 3
    trainer.fit(module)
    return module.batches, bits(files_of(trainer))


@slow
def test_a_finished_fit_does_not_bring_back_its_files_over_a_later_ones(tmp_path):
    assert_survives(in_two_stages, tmp_path, (12,))


def beside_its_start(folder, kill):
    start = folder / "checkpoints/epoch=0-step=5.ckpt"
    from_usual(True, folder, kill, start)
    return start.exists()


@slow
def test_the_file_that_was_given_as_ckpt_path_stays(tmp_path):
    script(False, tmp_path, None, max_epochs=1)
    assert [launched(1, beside_its_start, tmp_path, kill) for kill in (7, None)] == [None, True]


def workers_left(folder):
    trainer = trainer_of(True, folder, max_epochs=1)
    trainer.fit(with_workers(persistent_workers=True)())
    return len(multiprocessing.active_children())


@slow
def test_persistent_workers_end_with_the_fit(tmp_path):
    assert launched(1, workers_left, tmp_path) == 0
