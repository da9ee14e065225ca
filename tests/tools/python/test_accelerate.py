"""Accelerate with ckpt beside Accelerate alone: each option of docs/accelerate.md, with real kills."""

import copy
import functools
import os
import pathlib
import warnings

import pytest
from support import cli
from support.jobs import launched, refusal
from support.package import ckpt

torch = cli.need_module("torch")
accelerate = cli.need_module("accelerate")
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration  # noqa: E402
from ckpt.accelerate import Accelerator  # noqa: E402
from support.frameworks import Noisy, Stream, assert_survives, bits, die, network, seed_all, shard_on_cpus  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]
slow = pytest.mark.slow

EPOCHS, BATCHES = 3, 5
KILLS = (3, 5, 8, 11)


class Tally:
    def __init__(self):
        self.batches = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Job:
    """What any script sets up. An epoch has five batches on any number of ranks, of which the last is short."""

    def __init__(self, kind, *, loading=None, rows=Noisy, loader=None, models=1, shards=False, **options):
        size, loading = int(os.environ.get("WORLD_SIZE", 1)), loading or {}
        if shards:
            shard_on_cpus()
        self.accelerator = kind(cpu=True, dataloader_config=DataLoaderConfiguration(**loading), **options)
        assert self.accelerator.num_processes == size
        seed_all(0)
        data = rows(19 * (1 if loading.get("split_batches") else size))
        loaders = (
            DataLoader(data, 4, shuffle=not isinstance(data, Stream), **loader or {}),
            DataLoader((steady if rows is steady else Noisy)(8), 4, True),
        )
        self.trained = []
        for _ in range(models):
            optimizer = torch.optim.AdamW((model := network()).parameters(), 0.05)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
            self.trained.append(self.accelerator.prepare(model, optimizer, scheduler))
        assert shards == hasattr(next(self.trained[0][0].parameters()), "full_tensor")
        self.loader, self.val_loader = self.accelerator.prepare(*loaders)
        self.tally, self.average, self.count = Tally(), torch.optim.swa_utils.AveragedModel(network()), 0
        self.accelerator.register_for_checkpointing(self.tally, self.average)
        seed_all(1 + self.accelerator.process_index)

    def train_on(self, batch, kill):
        if self.tally.batches == kill and self.accelerator.is_last_process:
            die()
        with self.accelerator.accumulate(*(parts[0] for parts in self.trained)):
            for model, optimizer, scheduler in self.trained:
                self.accelerator.backward((model(batch) - batch[:, :1]).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        # To Accelerate, a loader that was left early stays the one that decides when to synchronise.
        looks = next if self.accelerator.gradient_accumulation_steps == 1 else lambda batches: torch.cat(list(batches))
        self.average.module[0].bias.data += looks(iter(self.val_loader)).mean()
        self.tally.batches += 1
        self.count += 1

    def outcome(self):
        states = [[part.state_dict() for part in parts] for parts in self.trained]
        return self.count, bits([states, self.average.state_dict(), self.tally.batches, torch.rand(1)])


def with_a_run(ours, folder, kill, **options):
    job = Job(accelerate.Accelerator, **options)
    run = ckpt.Run(folder, keep=2) if ours else None
    if run:
        run.resume(job.accelerator)
    for _ in range(job.loader.iteration, EPOCHS):
        for batch in job.loader:
            job.train_on(batch, kill)
            if run:
                run.save(job.tally.batches, job.accelerator)
        torch.rand(1)  # whatever ends an epoch
    if run:
        run.close()
    return job.outcome()


def as_usual(ours, folder, kill, *, skips="method", total_limit=2, **options):
    """As Accelerate's own examples have it, but for the class."""
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=total_limit)
    job = Job(Accelerator if ours else accelerate.Accelerator, project_config=project, **options)
    if any(folder.glob("checkpoints/checkpoint_*")):
        job.accelerator.load_state()
    first, done = divmod(job.tally.batches, BATCHES)
    for epoch in range(first, EPOCHS):
        skip = done if epoch == first else 0
        loader = job.accelerator.skip_first_batches(job.loader, skip) if skip and skips == "method" else job.loader
        for number, batch in enumerate(loader):
            if skips == "continue" and number < skip:
                continue
            job.train_on(batch, kill)
            if ours:
                job.accelerator.save_state()
    return job.outcome()


def steady(size):
    return [torch.full((4,), float(index)).sin() for index in range(size)]


OPTIONS = {
    "shuffled": {},
    "use_seedable_sampler": {"loading": {"use_seedable_sampler": True, "data_seed": 3}},
    "dispatch_batches": {"loading": {"dispatch_batches": True}},
    "split_batches": {"loading": {"split_batches": True}},
    "even_batches": {"loading": {"even_batches": False}},
    "stream": {"rows": lambda size: Stream(Noisy(size))},
    "use_stateful_dataloader": {
        "rows": steady,
        "loading": {"use_stateful_dataloader": True, "use_seedable_sampler": True},
    },
    "persistent_workers": {"loader": {"num_workers": 2, "persistent_workers": True}},
    "gradient_accumulation_steps": {"gradient_accumulation_steps": 2},
    "mixed_precision": {"mixed_precision": "bf16"},
    "rng_types": {"rng_types": ["torch", "generator"]},
    "several models": {"models": 2},
}


@pytest.mark.parametrize("script", [with_a_run, as_usual])
@pytest.mark.parametrize("option", [pytest.param(name, marks=() if name == "shuffled" else slow) for name in OPTIONS])
def test_a_killed_script_ends_as_its_whole_run_with_accelerate_alone(tmp_path, option, script):
    if "stateful" in option:
        cli.need_module("torchdata.stateful_dataloader")
    assert_survives(functools.partial(script, **OPTIONS[option]), tmp_path, KILLS)


@slow
@pytest.mark.parametrize("option", [*list(OPTIONS)[:6], "gradient_accumulation_steps", "rng_types", "FSDP2"])
def test_so_does_one_of_two_ranks(tmp_path, option):
    options = OPTIONS.get(option, {"shards": True})
    assert_survives(functools.partial(with_a_run, **options), tmp_path / "run", (3, 8), 2)
    assert_survives(functools.partial(as_usual, **options), tmp_path / "usual", (8,), 2)


@slow
def test_so_does_one_that_passes_over_the_done_batches_by_itself(tmp_path):
    assert_survives(functools.partial(as_usual, skips="continue"), tmp_path, KILLS)


def leaving(folder, last):
    job = Job(accelerate.Accelerator)
    with ckpt.Run(folder) as run:
        run.resume(job.accelerator)
        while job.tally.batches < last:
            for batch in job.loader:
                job.train_on(batch, None)
                if job.tally.batches == last:
                    break
        run.save(last, job.accelerator)
    return job.outcome()[1]


def test_a_loop_that_is_left_before_its_save_keeps_its_place(tmp_path):
    launched(1, leaving, tmp_path / "a", 7)
    assert launched(1, leaving, tmp_path / "a", 9) == launched(1, leaving, tmp_path / "b", 9)


def keeping(folder):
    as_usual(True, folder, None)
    assert sorted(os.listdir(folder / "checkpoints")) == ["checkpoint_13", "checkpoint_14"]
    cli.flip(folder / "checkpoints/checkpoint_14/state.ckpt", -2000)
    with pytest.warns(ckpt.CheckpointWarning, match="Skipped.*checkpoint_14"):
        assert as_usual(True, folder, None)[0] == 1
    assert ckpt.validate(folder / "checkpoints/checkpoint_14")["ok"]
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, iteration=14)
    return refusal(Job(Accelerator, project_config=project).accelerator.save_state).code


def test_automatic_naming_keeps_the_newest_passes_over_damage_and_overwrites_nothing(tmp_path):
    assert launched(1, keeping, tmp_path) == "AlreadyExists"


def with_hooks(ours, folder, kill):
    job = Job(Accelerator if ours else accelerate.Accelerator)
    done = []

    def save_hook(models, weights, place):
        pathlib.Path(place, "done").write_text(str(job.tally.batches))
        die() if job.tally.batches == kill else weights.pop()

    job.accelerator.register_save_state_pre_hook(save_hook)
    job.accelerator.register_load_state_pre_hook(
        lambda _, place: done.append(int(pathlib.Path(place, "done").read_text()))
    )
    if saved := sorted(folder.glob("step_*")):
        job.accelerator.load_state(saved[-1])
    for batch in job.accelerator.skip_first_batches(job.loader, done[0]) if done else job.loader:
        job.train_on(batch, None)
        job.accelerator.save_state(folder / f"step_{job.tally.batches}")
    return job.outcome()


def test_hooks_keep_their_files_and_a_folder_appears_only_once_it_is_whole(tmp_path):
    assert_survives(with_hooks, tmp_path, (3,))
    assert sorted(os.listdir(tmp_path / "ours")) == [f"step_{step}" for step in range(1, 6)]


def on_the_main_process(folder, resumes):
    ckpt._meeting._PLAIN_SECONDS = 0.2
    warnings.filterwarnings("ignore", ".*derived anew")
    job, seen = Job(Accelerator, rows=lambda size: torch.stack(steady(size))), []
    loader = job.accelerator.prepare(DataLoader(range(40), 4, shuffle=True))
    if resumes:
        job.accelerator.load_state(folder)
    for number, batch in enumerate(job.accelerator.skip_first_batches(loader, 2) if resumes else loader):
        seen.append(job.accelerator.gather(batch).tolist())
        if number == 1 and not resumes and job.accelerator.is_main_process:
            job.accelerator.save_state(folder)
    return seen


@slow
def test_the_main_process_may_save_alone_and_the_order_still_holds(tmp_path):
    whole = launched(2, on_the_main_process, tmp_path / "a", False)
    assert launched(2, on_the_main_process, tmp_path / "a", True) == whole[2:]


def from_accelerates_own(folder):
    theirs, ours = Job(accelerate.Accelerator), Job(Accelerator)
    theirs.train_on(next(iter(theirs.loader)), None)
    theirs.accelerator.save_state(folder)
    expected = theirs.outcome()[1]
    ours.accelerator.load_state(folder)
    return ours.outcome()[1] == expected, len(list(ours.accelerator.skip_first_batches(ours.loader, 2)))


def test_accelerates_own_folder_loads_as_ever(tmp_path):
    assert launched(1, from_accelerates_own, tmp_path) == (True, 3)


def misuses(folder):
    job = Job(Accelerator)
    for batch in job.loader:
        job.train_on(batch, None)
        job.accelerator.save_state(folder / "state")
        break
    job.accelerator.load_state(folder / "state")
    found = [refusal(lambda: [job.train_on(batch, None) for batch in accelerate.skip_first_batches(job.loader, 1)])]
    job = Job(accelerate.Accelerator)
    with ckpt.Run(folder / "run") as run:
        found += [refusal(run.save, 1, job.accelerator) for _ in job.loader][:1]
        found += [refusal(run.save, 1, job.trained[0][0], accelerator=job.accelerator)]
    job.accelerator.state.distributed_type = accelerate.DistributedType.DEEPSPEED
    with ckpt.Run(folder / "run") as run:
        return [error.message for error in (*found, refusal(run.resume, job.accelerator))]


def test_what_could_not_be_resumed_is_refused(tmp_path):
    words = ["from ckpt.accelerate", "run.resume(accelerator)", "place of the model", "DEEPSPEED"]
    assert [one in message for one, message in zip(words, launched(1, misuses, tmp_path), strict=True)] == [True] * 4


def unshared(folder):
    found = [refusal(Accelerator, cpu=True, project_config=ProjectConfiguration(save_on_each_node=True))]
    job = Job(Accelerator, shards=True, gradient_accumulation_steps=2)
    job.train_on(next(iter(job.loader)), None)
    return [error.message for error in (*found, refusal(job.accelerator.save_state, folder / "a"))]


@slow
def test_a_disk_for_each_node_and_sharded_gradients_are_refused(tmp_path):
    first, second = launched(2, unshared, tmp_path)
    assert "save_on_each_node" in first and "sync_gradients" in second


@slow
@pytest.mark.parametrize("script", [with_a_run, as_usual])
def test_so_does_one_of_three_ranks_whose_sums_depend_on_the_buckets(tmp_path, script):
    assert_survives(script, tmp_path, (1, 8), 3)


def with_short_epochs(ours, folder, kill):
    job = Job(Accelerator if ours else accelerate.Accelerator)
    kept = iter(job.loader)
    next(kept)
    if (folder / "latest").exists():
        job.accelerator.load_state(folder / "latest")
    for _ in range(job.tally.batches // 3, 4):
        for _, batch in zip(range(3), job.loader, strict=False):
            job.train_on(batch, kill)
            next(iter(job.loader))
        if ours:
            job.accelerator.save_state(folder / "latest")
    assert len(copy.deepcopy(job.val_loader)) == 2 and len(job.accelerator.skip_first_batches(job.loader, 2)) == 3
    return job.outcome()


@slow
def test_so_does_one_that_cuts_its_epochs_short_and_looks_at_batches(tmp_path):
    assert_survives(with_short_epochs, tmp_path, (4, 7))


def loading_a_part(folder):
    job = Job(Accelerator)
    job.train_on(next(iter(job.loader)), None)
    job.accelerator.save_state(folder)
    job.accelerator.prepare(DataLoader(range(3)))
    job.accelerator.load_state(folder)
    evaluator = Accelerator(cpu=True)
    model = evaluator.prepare(network())
    evaluator.load_state(folder)
    return bits(model.state_dict()) == bits(job.trained[0][0].state_dict())


def test_a_script_may_load_with_a_further_loader_or_with_the_model_alone(tmp_path):
    assert launched(1, loading_a_part, tmp_path)
