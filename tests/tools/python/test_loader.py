"""A ResumableLoader goes on in the order that it had, or refuses."""

import itertools
import random
import types

import pytest
from support import cli
from support.package import ckpt

torch = cli.need_module("torch")
from support import frameworks  # noqa: E402
from support.frameworks import Noisy, seed_all  # noqa: E402
from support.torch_models import np  # noqa: E402
from torch.utils import data  # noqa: E402

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:.*(fork|worker)")]

ROWS = range(12)


class Stream(data.IterableDataset):
    def __init__(self, start=0):
        self.start = start

    def __iter__(self):
        return iter(range(self.start, self.start + 12))


class Shuffler(data.Sampler):
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        rows = list(ROWS)
        self.shuffle(rows)
        return iter(rows)


def holding(generator):
    sampler = Shuffler(generator.shuffle)
    sampler.rng = generator
    return sampler


def batched(sampler, size=3, drop_last=False):
    return data.DataLoader(ROWS, batch_sampler=data.BatchSampler(sampler, size, drop_last))


def prepared(**options):
    prepare = cli.need_module("accelerate.data_loader").prepare_data_loader
    return prepare(data.DataLoader(ROWS, 2, shuffle=True), num_processes=2, process_index=0, **options)


def batches(folder, make, until):
    torch.manual_seed(0)
    loader, seen, model = ckpt.ResumableLoader(make()), [], torch.nn.Identity()
    with ckpt.Run(folder) as run:
        step = run.resume(model, loader=loader)
        while True:
            for batch in loader:
                seen.append(batch.tolist())
                if step + len(seen) == until:
                    run.save(until, model, loader=loader)
                    return seen


LOADERS = {
    "shuffled": lambda: data.DataLoader(ROWS, 3, shuffle=True),
    "unbatched": lambda: data.DataLoader(torch.arange(4), None, shuffle=True),
    "weighted": lambda: batched(data.WeightedRandomSampler([1.0] * 12, 12)),
    "distributed": lambda: batched(data.DistributedSampler(ROWS, 1, 0)),
    "NumPy's generator": lambda: batched(holding(np.random.default_rng(0))),
    "Python's generator": lambda: batched(holding(random.Random(0))),
    "stream": lambda: data.DataLoader(Stream(), 3),
    "Accelerate": prepared,
    "Accelerate, seedable": lambda: prepared(use_seedable_sampler=True),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_goes_on_in_its_second_epoch_in_the_order_of_the_bare_one(tmp_path, kind):
    torch.manual_seed(0)
    bare, expected = LOADERS[kind](), []
    for epoch in range(4):
        if kind == "distributed":
            bare.batch_sampler.sampler.set_epoch(epoch)
        expected += [batch.tolist() for batch in bare]
    assert batches(tmp_path, LOADERS[kind], 5) + batches(tmp_path, LOADERS[kind], 11) == expected[:11]


CHANGES = {
    "workers of a stream": lambda changed: data.DataLoader(Stream(), 3, num_workers=2 * changed),
    "inner sampler": lambda changed: batched((data.RandomSampler if changed else data.SequentialSampler)(ROWS)),
    "inner batch size": lambda changed: batched(data.SequentialSampler(ROWS), 4 + changed),
    "inner seed": lambda changed: batched(data.DistributedSampler(ROWS, 1, 0, seed=changed)),
    "rank": lambda changed: batched(data.DistributedSampler(ROWS, 2, changed)),
    "replacement": lambda changed: batched(data.RandomSampler(ROWS, replacement=bool(changed))),
    "rows": lambda changed: data.DataLoader(range(11 + changed), 3, shuffle=True),
    "split": lambda changed: data.DataLoader(data.Subset(ROWS, [0, 1, 2, 3, 4 + changed]), 2),
    "generator": lambda changed: data.DataLoader(ROWS, 3, True, generator=torch.Generator() if changed else None),
    "weights": lambda changed: batched(data.WeightedRandomSampler([1 + changed / 99] + [1] * 11, 12)),
    "list of rows": lambda changed: data.DataLoader(ROWS, 3, sampler=[0, 1, 2, 3, 4 + changed]),
    "hidden generator": lambda changed: batched(Shuffler(lambda rows: random.Random(changed).shuffle(rows))),
    "stream": lambda changed: data.DataLoader(Stream(changed), 3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_loader_that_would_give_another_order_is_refused(tmp_path, change):
    batches(tmp_path, lambda: CHANGES[change](0), 1)
    with pytest.raises(ckpt.Error, match="another order|otherwise than before"):
        batches(tmp_path, lambda: CHANGES[change](1), 2)
    batches(tmp_path, lambda: CHANGES[change](0), 2)


def test_a_loader_whose_order_is_a_matter_of_timing_is_refused():
    with pytest.raises(ckpt.Error, match="in_order"):
        ckpt.ResumableLoader(data.DataLoader(ROWS, num_workers=2, in_order=False))


class Counted(data.Dataset):
    """It counts in shared memory how often each row is fetched, by whichever worker."""

    def __init__(self, size):
        self.fetched = torch.zeros(size, dtype=torch.int32).share_memory_()

    def __len__(self):
        return len(self.fetched)

    def __getitems__(self, rows):
        self.fetched[rows] += 1
        return [torch.tensor(rows)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_late_in_a_long_epoch_fetches_no_row_that_was_done(tmp_path, workers):
    def loader_of(rows):
        return data.DataLoader(rows, 500, shuffle=True, num_workers=workers, persistent_workers=bool(workers))

    done = torch.tensor(batches(tmp_path, lambda: loader_of(Counted(100_000)), 180)).flatten()
    rows = Counted(100_000)
    loader = ckpt.ResumableLoader(loader_of(rows))
    with ckpt.Run(tmp_path) as run:
        run.resume(torch.nn.Identity(), loader=loader)
    rest = torch.cat([batch.flatten() for batch in loader])
    assert len(done) == 90_000 and not rows.fetched[done].any()
    assert len(rest) == 10_000 and rows.fetched[rest].eq(1).all()


class Augmented(Noisy):
    """With a generator deep inside, which is made at its first use from the worker's seed."""

    def __init__(self):
        super().__init__(14)
        self.transforms = [types.SimpleNamespace(generator=None)]

    def __getitem__(self, index):
        transform, worker = self.transforms[0], data.get_worker_info()
        transform.generator = transform.generator or random.Random(worker.seed if worker else 0)
        return (
            super().__getitem__(index) + transform.generator.random() + (worker.seed % 7 + worker.id if worker else 0)
        )


class Endless(data.Sampler):
    """It draws from the global generator, between the training's own draws."""

    def __iter__(self):
        for _ in range(3):
            yield from torch.randperm(5).tolist()


class Eager(data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(14).tolist())


class Counting(data.Sampler):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(14), 14))


class Remembering(Noisy):
    given = 0

    def __getitem__(self, index):
        self.given += 1
        return super().__getitem__(index) + self.given


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
DRAWING = {
    "in the main process": lambda: data.DataLoader(Augmented(), 3, True),
    "in workers": lambda: data.DataLoader(Augmented(), 3, True, num_workers=2),
    "in persistent workers": lambda: data.DataLoader(Augmented(), 3, True, **PERSISTENT),
    "in persistent workers, seeded": lambda: data.DataLoader(
        Augmented(), 3, True, generator=torch.Generator(), **PERSISTENT
    ),
    "in persistent workers of a stream": lambda: data.DataLoader(frameworks.Stream(Augmented()), 3, **PERSISTENT),
    "in a sampler, as it goes": lambda: data.DataLoader(Augmented(), 3, sampler=Endless(), num_workers=1),
    "in a sampler, as it starts": lambda: data.DataLoader(Augmented(), 3, sampler=Eager(), **PERSISTENT),
    "in a sampler that counts its epochs": lambda: data.DataLoader(Augmented(), 3, sampler=Counting()),
    "replayed": lambda: data.DataLoader(Remembering(14), 3, True, num_workers=2),
}


@pytest.mark.parametrize("where", DRAWING)
def test_what_is_drawn_at_random_is_what_the_bare_loader_draws(tmp_path, where):
    def draws(loader, until, step=0):
        for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), until - step):
            yield batch.tolist(), torch.rand(()).item(), random.random()

    seed_all(0)
    expected, seen = list(draws(DRAWING[where](), 17)), []
    for until in (1, 5, 6, 9, 17):
        seed_all(0 if until == 1 else until)
        loader = ckpt.ResumableLoader(DRAWING[where](), replay=where == "replayed")
        with ckpt.Run(tmp_path) as run:
            seen += draws(loader, until, run.resume(torch.nn.Identity(), loader=loader))
            run.save(until, torch.nn.Identity(), loader=loader)
    assert seen == expected


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_torchdatas_stateful_loader_is_an_object_of_a_run(tmp_path, workers):
    stateful = cli.need_module("torchdata.stateful_dataloader").StatefulDataLoader

    def seen(folder, until):
        seed_all(0)
        loader, found = stateful(ROWS, 3, shuffle=True, num_workers=workers), []
        with ckpt.Run(folder) as run:
            step = run.resume(torch.nn.Identity(), loader=loader)
            for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), until - step):
                found.append((batch.tolist(), torch.rand(()).item()))
            run.save(until, torch.nn.Identity(), loader=loader)
        return found

    assert [one for until in (2, 4, 5, 11) for one in seen(tmp_path / "a", until)] == seen(tmp_path / "b", 11)
