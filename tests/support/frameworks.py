"""What the tests of the three frameworks share: data that draws at random, kills, and bits to compare."""

import os
import random
import signal
import time

import numpy as np
import torch
import torch._dynamo  # or each fork would import it with its first optimizer
from support.jobs import launched


class Noisy(torch.utils.data.Dataset):
    """Its rows depend on every generator, as augmented ones do."""

    def __init__(self, size=20):
        self.size, self.own = size, np.random.default_rng(0)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + self.own.random()
        return (torch.arange(4) * index).sin() + torch.rand(4) / 4 + noise / 9


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        start, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.rows[index] for index in range(start, len(self.rows), stride))


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def seed_all(seed):
    for seeder in (torch.manual_seed, np.random.seed, random.seed):
        seeder(seed)


def shard_on_cpus(**options):
    """Accelerate chooses FSDP only on GPUs, so it is told that it has chosen it."""
    import accelerate

    state = accelerate.Accelerator(cpu=True).state
    state.distributed_type = accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, **options)


def die():
    """Once a save that is under way has had a moment. It need not have ended."""
    time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def bits(value):
    """Of a tree of tensors, as something to compare and to send."""
    if isinstance(value, torch.Tensor):
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        return value.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: bits(part) for key, part in value.items()}
    return [bits(part) for part in value] if isinstance(value, list | tuple) else value


def differences(ours, theirs, place=()):
    if type(ours) is type(theirs) and isinstance(ours, dict | list | tuple) and len(ours) == len(theirs):
        pairs = [list(one.items() if isinstance(one, dict) else enumerate(one)) for one in (ours, theirs)]
        if [key for key, _ in pairs[0]] == [key for key, _ in pairs[1]]:
            return [
                found for (key, a), (_, b) in zip(*pairs, strict=True) for found in differences(a, b, (*place, key))
            ]
    return [] if ours == theirs else [place]


def assert_survives(script, tmp_path, kills, size=1):
    """`script(ours, folder, kill)` returns how many batches it has trained on, and what it has ended with.

    Killed at each of these steps in turn, ours must end as the framework's own does in one go. Then it trains no more.
    """
    whole, expected = launched(size, script, False, tmp_path / "plain", None)
    for kill in kills:
        assert launched(size, script, True, tmp_path / "ours", kill) is None
    rest, outcome = launched(size, script, True, tmp_path / "ours", None)
    assert not (places := differences(outcome, expected)), places
    assert rest < whole, "it began anew"
    assert launched(size, script, True, tmp_path / "ours", None) == (0, expected)
    return expected
