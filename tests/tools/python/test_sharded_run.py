"""A Run of several ranks: kills, ranks that hang or stray, what is a rank's own, and another number of ranks."""

import importlib
import os
import random
import signal
import threading
import time
import warnings

import numpy as np
import pytest
from support import cli
from support.package import ckpt
from support.runs import assert_same_end, steps

torch = cli.need_module("torch")
pytestmark = [pytest.mark.frameworks, pytest.mark.slow]

import torch.distributed as dist  # noqa: E402
from support import sharded  # noqa: E402
from support.jobs import on_ranks, refusal  # noqa: E402
from support.sharded import differences, gathered  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor, Replicate, Shard  # noqa: E402
from torch.utils import data  # noqa: E402

ROWS = 103


def with_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 33), nn.BatchNorm1d(33), nn.Dropout(0.3), nn.ReLU(), nn.Linear(33, 1))


def loader_of(batch=4, **options):
    rows = data.TensorDataset(torch.arange(ROWS))
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    return ckpt.ResumableLoader(
        data.DataLoader(rows, batch, sampler=data.DistributedSampler(rows, ranks, rank, **options))
    )


class Average:
    """As people write it: no module, and its state is whatever kind of tensor the model has."""

    def __init__(self, model):
        self.shadow = {name: one.detach().clone() for name, one in model.state_dict().items()}

    def update(self, model):
        for name, one in model.state_dict().items():
            self.shadow[name].copy_(one if not one.is_floating_point() else self.shadow[name].lerp(one, 0.1))

    def state_dict(self):
        return self.shadow

    def load_state_dict(self, state):
        self.shadow = dict(state)


def train_with_fsdp(folder, last, kill=None):
    model = with_norm()
    for module in (model[0], model):
        fully_shard(module, mesh=sharded.mesh_of(dist.get_world_size()))
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(1 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=last + 1)
    objects = {"scheduler": scheduler, "loader": loader_of(), "average": Average(model)}
    with ckpt.Run(folder, keep=2, save_every=2) as run:
        step = run.resume(model, optimizer, **objects)
        while step < last:
            for (rows,) in objects["loader"]:
                inputs = (rows[:, None] * torch.arange(5)).sin() + random.random() + np.random.rand()
                model(inputs).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                objects["average"].update(model)
                step += 1
                if kill and (step, dist.get_rank()) == kill[:2]:
                    threading.Timer(kill[2], os.kill, [os.getpid(), signal.SIGKILL]).start()
                if run.due(step):
                    run.save(step, model, optimizer, **objects)
                if step == last:
                    break
    return model[1].running_mean


def test_an_fsdp_loop_whose_ranks_are_killed_at_random_ends_in_the_same_bits(tmp_path):
    calm = on_ranks(3, train_with_fsdp, tmp_path / "calm", 60)
    rng = random.Random(5)
    for step in (6, 14, 22, 30):
        kill = (step, rng.randrange(3), rng.random() / 20)
        assert on_ranks(3, train_with_fsdp, tmp_path / "killed", 60, kill, lost="any") is None
        assert 0 < steps(tmp_path / "killed")[-1] < 60
    killed = on_ranks(3, train_with_fsdp, tmp_path / "killed", 60)
    assert_same_end(tmp_path / "killed", tmp_path / "calm")
    assert all(map(torch.equal, calm, killed)) and not torch.equal(calm[0], calm[1])


def save_while_one_is_lost(folder, victim, number, moment):
    model, optimizer = sharded.trained("fsdp")
    run = ckpt.Run(folder)
    run.save(1, model, optimizer)
    run.wait()
    if dist.get_rank() == victim:
        transport, calls = run._ranks._transport, iter(range(10**6))
        group = transport._group

        class Failing:
            send = group.send

            def recv(self, tensors, peer, channel):
                if channel == moment[0] and next(calls) == moment[1]:
                    os.kill(os.getpid(), number)
                return group.recv(tensors, peer, channel)

        transport._group = Failing()
    error = refusal(lambda: [run.save(2, model, optimizer), run.wait()])
    return error.code, error.message


@pytest.mark.parametrize(
    ("victim", "number", "moment"),
    [(2, signal.SIGKILL, (1, 6)), (0, signal.SIGSTOP, (1, 12)), (1, signal.SIGSTOP, (0, 3))],
    ids=["dies while writing", "the leader hangs while writing", "hangs while planning"],
)
def test_a_rank_that_dies_or_hangs_leaves_no_marker_and_the_others_raise(tmp_path, victim, number, moment):
    arguments = (tmp_path, victim, number, moment)
    outcomes = on_ranks(3, save_while_one_is_lost, *arguments, environment={"CKPT_TIMEOUT": "5"}, lost=[victim])
    for code, message in filter(None, outcomes):
        assert code == "IoError" and "lost each other" in message
    assert steps(tmp_path) == [1]


def save_on_rank_0(folder):
    model, optimizer = sharded.trained("fsdp")
    first, messages = dist.get_rank() == 0, []
    if first:
        messages.append(refusal(ckpt.save, folder / "a.ckpt", model, optimizer).message)
    dist.barrier()
    ckpt.save(folder / "b.ckpt", model, optimizer)
    run = ckpt.Run(folder / "run")
    messages.append(refusal(lambda: run.save(1, model, optimizer) if first else run.due(2)).message)
    run.save(3, model, optimizer)
    run.wait()
    return messages + ([refusal(run.save, 4, model, optimizer).message] if first else [])


def test_a_save_on_rank_0_alone_raises_with_the_reason(tmp_path):
    first, second = on_ranks(2, save_on_rank_0, tmp_path, environment={"CKPT_TIMEOUT": "3"})
    assert all("`if rank == 0`" in message for message in first + second)
    assert "rank 0 has called ckpt.save, and not all others did" in first[0] and "in run.save for step 4" in first[2]
    assert first[1] == second[0] and "rank 0 has called run.save for step 1, but rank 1 has called run.due" in first[1]
    assert steps(tmp_path / "run") == [3] and not (tmp_path / "a.ckpt").exists()


def parts_with_own_state():
    rank = dist.get_rank() if dist.is_initialized() else 0
    model = with_norm()
    for seed in (torch.manual_seed, np.random.seed):
        seed(rank // 2)
    random.seed(0)
    objects = {
        "ema": torch.optim.swa_utils.AveragedModel(model),
        "own": np.random.default_rng(rank),
        "common": torch.Generator().manual_seed(5),
    }
    return model, torch.optim.AdamW(model.parameters()), objects


def summary(model, optimizer, objects):
    return {
        "weights": [one.detach() for one in (*model.parameters(), *objects["ema"].parameters())],
        "moments": [state["exp_avg_sq"] for state in optimizer.state.values()],
        "buffers": [model[1].running_mean, objects["ema"].module[1].running_var],
        "common": [torch.rand(3, generator=objects["common"])],
        "own": [torch.tensor([objects["own"].random()])],
        "torch": [torch.rand(3)],
        "python": [torch.tensor([random.random()])],
    }


def save_own_state(folder):
    model, optimizer, objects = parts_with_own_state()
    for step in range(2):
        model(torch.randn(4, 5) + dist.get_rank())
        sharded.update(model, optimizer, step)
        objects["ema"].update_parameters(model)
        torch.rand(1, generator=objects["common"])
    with ckpt.Run(folder) as run:
        run.save(2, model, optimizer, **objects)
    return summary(model, optimizer, objects)


def resume_own_state(folder, elastic):
    model, optimizer, objects = parts_with_own_state()
    with ckpt.Run(folder) as run:
        if not elastic:
            assert run.resume(model, optimizer, **objects) == 2
            return summary(model, optimizer, objects)
        assert "elastic=True" in refusal(run.resume, model, optimizer, **objects).message
        with pytest.warns(ckpt.CheckpointWarning, match="derived anew: own, those of Python.*1.running_mean"):
            assert run.resume(model, optimizer, elastic=True, **objects) == 2
    return summary(model, optimizer, objects)


def alike(ours, theirs):
    return {key for key in ours if all(map(torch.equal, ours[key], theirs[key]))}


def test_what_is_a_ranks_own_is_decided_tensor_by_tensor(tmp_path):
    saved = on_ranks(2, save_own_state, tmp_path)
    with ckpt.open(tmp_path) as file:
        own = {name.removeprefix("ranks.1.") for name in file if name.startswith("ranks.")}
    assert own == {f"{start}1.running_{end}" for start in ("", "objects.ema.module.") for end in ("mean", "var")}
    for ours, theirs in zip(on_ranks(2, resume_own_state, tmp_path, False), saved, strict=True):
        assert alike(ours, theirs) == ours.keys()

    three = on_ranks(3, resume_own_state, tmp_path, True)
    for one in (*three, resume_own_state(tmp_path, True)):
        assert alike(one, saved[0]) == {"weights", "moments", "buffers", "common"}
    assert {"torch", "python", "own"} & alike(three[0], three[1]) == {"torch", "python"}  # as the script seeds them
    assert {"torch", "python", "own"} & alike(three[0], three[2]) == {"python"}
    assert alike(on_ranks(3, resume_own_state, tmp_path, True)[2], three[2]) == three[2].keys()

    for name, options in (("", {}), ("module.", {"object": "ema"})):
        model = with_norm()
        ckpt.load(tmp_path, model, **options)
        assert torch.equal(model[1].running_var if name else model[1].running_mean, saved[0]["buffers"][bool(name)])


def go_on_for(folder, batches, batch, topology):
    warnings.filterwarnings("ignore", ".*derived anew")
    model, optimizer = sharded.build(topology, tied=False)
    loader, seen = loader_of(batch, seed=3), []
    with ckpt.Run(folder) as run:
        step = run.resume(model, optimizer, elastic=True, loader=loader)
        before = gathered(model, optimizer)
        while len(seen) < batches:
            for (rows,) in loader:
                seen.append((loader.epoch, rows.tolist()))
                if len(seen) == batches:
                    break
        sharded.update(model, optimizer, step)
        run.save(step + 1, model, optimizer, loader=loader)
    return seen, before, gathered(model, optimizer)


def test_on_other_ranks_the_state_is_exact_and_the_loader_gives_just_what_is_unseen(tmp_path):
    epochs, last = {}, None
    for size, batches, batch, topology in [
        (2, 3, 4, "fsdp"),
        (3, 2, 5, "pipeline"),
        (3, 1, 5, "pipeline"),
        (3, 1, 2, "zero"),
        (2, 6, 7, "tp"),
    ]:
        outcomes = on_ranks(size, go_on_for, tmp_path, batches, batch, topology)
        assert last is None or differences(outcomes[0][1], last) == []
        last = outcomes[0][2]
        for epoch, rows in (one for seen, _, _ in outcomes for one in seen):
            epochs.setdefault(epoch, []).extend(rows)
    assert sorted(epochs[0]) == list(range(ROWS))  # 28 were left for the last two ranks, so none came twice
    whole = data.DistributedSampler(range(ROWS), 1, 0, seed=3)
    whole.set_epoch(1)
    assert sorted(epochs[1]) == sorted(list(whole)[: len(epochs[1])])


def save_shards_that_differ(folder):
    part = sharded.mesh_of(2, 2)["inner"]
    average = Average(nn.Identity())
    average.shadow["w"] = DTensor.from_local(torch.full((2**20,), dist.get_rank() // 2), part, [Shard(0)])
    with ckpt.Run(folder) as run:
        run.save(1, with_norm(), average=average)
        run.log(1, norm=DTensor.from_local(torch.tensor(2.0), part, [Replicate()]))
        if dist.get_rank() == 0:
            assert "full_tensor()" in refusal(run.log, 1, all=average.shadow["w"]).message


def test_replicas_that_may_differ_are_not_mixed_and_a_replicated_dtensor_is_logged(tmp_path):
    on_ranks(4, save_shards_that_differ, tmp_path)
    assert not ckpt.open(tmp_path)["objects.average.w"].any()
    assert (tmp_path / "log.jsonl").read_text() == '{"step":1,"norm":2.0}\n'


def go_on_in_the_same_store(folder):
    """As after a restart by torchrun, whose store outlives its workers."""
    meeting = importlib.import_module("ckpt._meeting")
    stage = sharded.shard(sharded.whole_model(tied=False), "pipeline")
    if dist.get_rank() == 0:  # and was killed as it waited
        meeting._announce(meeting.SAVE, folder / "a.ckpt", "its names")
    for attempt in range(3):
        meeting._forget()
        dist.barrier()
        time.sleep(0.3 * (dist.get_rank() != attempt % 2))
        ckpt.save(folder / "a.ckpt", stage)
        time.sleep(0.3 * (dist.get_rank() != attempt % 2))
        with ckpt.Run(folder / "run") as run:
            run.save(run.resume(stage) + 1, stage)


def test_what_dead_workers_have_left_in_the_store_misleads_nobody(tmp_path):
    on_ranks(2, go_on_in_the_same_store, tmp_path)
    assert steps(tmp_path / "run") == [1, 2, 3] and {"a.scale", "b.scale"} <= set(ckpt.open(tmp_path / "a.ckpt"))


class Tally:
    def __init__(self):
        self.count = dist.get_rank() if dist.is_initialized() else 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def save_undividable(folder):
    torch.manual_seed(dist.get_rank())
    loader = ckpt.ResumableLoader(data.DataLoader(range(50), 5, shuffle=True))
    next(iter(loader))
    with ckpt.Run(folder) as run:
        run.save(1, with_norm(), loader=loader, tally=Tally())


def test_what_cannot_be_divided_anew_is_refused_by_name(tmp_path):
    on_ranks(2, save_undividable, tmp_path)
    loader = ckpt.ResumableLoader(data.DataLoader(range(50), 5, shuffle=True))
    with ckpt.Run(tmp_path) as run:
        error = refusal(run.resume, with_norm(), elastic=True, loader=loader, tally=Tally())
    assert error.reshaped == ["loader", "tally"] and "DistributedSampler" in error.message


def train_replicas(folder, last):
    model = nn.parallel.DistributedDataParallel(with_norm(), bucket_cap_mb=0.0005)
    optimizer = torch.optim.AdamW(model.parameters())
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(dist.get_rank())
    with ckpt.Run(folder) as run:
        for _ in range(run.resume(model, optimizer), last):
            model(torch.randn(4, 5)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        run.save(last, model.module, optimizer)


def test_three_replicas_sum_their_gradients_after_a_resume_as_they_did_before(tmp_path):
    for folder, last in (("calm", 5), ("stopped", 1), ("stopped", 3), ("stopped", 5)):
        on_ranks(3, train_replicas, tmp_path / folder, last)
    assert_same_end(tmp_path / "stopped", tmp_path / "calm")
