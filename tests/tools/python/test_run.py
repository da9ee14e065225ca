import os
import random
import resource
import signal

import pytest
from support import cli
from support.package import SCRIPTS, TORCHRUN, ckpt, python
from support.runs import assert_same_end, contents, step_file, steps

torch = cli.need_module("torch")
from support.torch_models import Net, assert_same, state_of, update  # noqa: E402

pytestmark = pytest.mark.frameworks


def parts(seed=0):
    model = Net(seed)
    optimizer = torch.optim.AdamW([{"params": model.a.parameters()}, {"params": model.b.parameters(), "lr": 0.1}])
    return model, optimizer


@pytest.mark.parametrize(("launcher", "kills"), [([], 3), (TORCHRUN, 2)], ids=["alone", "two ranks"])
def test_a_loop_that_is_killed_at_random_ends_in_the_same_bits(tmp_path, launcher, kills):
    python(*launcher, SCRIPTS / "loop.py", tmp_path / "calm", 100)
    rng = random.Random(3)
    resumed_from = []
    for _ in range(kills):
        kill_step = max(resumed_from, default=0) + rng.randint(8, 15)
        killed = python(
            *launcher, SCRIPTS / "loop.py", tmp_path / "killed", 100, kill_step, rng.random() / 100, code=None
        )
        assert killed.returncode == -signal.SIGKILL or "SIGKILL" in killed.stderr, killed.stderr
        resumed_from.append(steps(tmp_path / "killed")[-1])
    python(*launcher, SCRIPTS / "loop.py", tmp_path / "killed", 100)
    assert any(step % 7 for step in resumed_from)  # an epoch has 7 batches
    assert_same_end(tmp_path / "killed", tmp_path / "calm")
    assert [report["integrity"] for report in cli.validate(tmp_path / "killed")] == ["verified"] * 2


def test_ranks_agree_and_refuse_together(tmp_path):
    python(*TORCHRUN, SCRIPTS / "ranks.py", tmp_path)
    with ckpt.Run(tmp_path) as run, pytest.raises(ckpt.Error, match="saved by 2 ranks"):
        run.resume(torch.nn.Linear(4, 4))


def test_each_save_holds_the_state_at_its_call_and_a_damaged_step_falls_back(tmp_path):
    model, optimizer = parts()
    expected = {}
    with ckpt.Run(tmp_path, keep=2) as run:
        assert run.resume(model, optimizer) == 0
        for step in (1, 2, 3):
            expected[step] = state_of(model, optimizer)
            run.save(step, model, optimizer, extra={"epoch": step})
            update(model, optimizer)
    assert steps(tmp_path) == [2, 3]
    cli.flip(step_file(tmp_path, 3), -100)
    with ckpt.Run(tmp_path) as run, pytest.warns(ckpt.CheckpointWarning, match="Skipped step 3"):
        assert (run.resume(model, optimizer), run.extra) == (2, {"epoch": 2})
    assert_same(state_of(model, optimizer), expected[2])


def test_an_unhealthy_step_is_saved_with_a_warning_and_never_resumed(tmp_path):
    model = Net()
    with pytest.warns(ckpt.CheckpointWarning, match="unhealthy"), ckpt.Run(tmp_path, keep=1) as run:
        run.save(1, model, extra={"best": torch.tensor(float("inf"))})
        model.a.bias.data[0] = float("nan")
        run.save(2, model)
    assert cli.inspect(tmp_path)["step"] == 1


def test_whatever_is_forgotten_at_a_resume_is_refused_and_nothing_changes(tmp_path):
    model, optimizer = parts()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    with ckpt.Run(tmp_path) as run:
        run.save(1, model, optimizer, scheduler=scheduler)
    model, optimizer = parts(1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    before = contents(tmp_path), state_of(model, optimizer)
    with ckpt.Run(tmp_path) as run:
        with pytest.raises(ckpt.Error, match="scheduler is extra"):
            run.resume(model, optimizer)
        with pytest.raises(ckpt.Error, match="optimizer is extra"):
            run.resume(model, scheduler=scheduler)
        with pytest.raises(ckpt.Error, match="call resume"):
            run.save(2, model)
        optimizer.param_groups.reverse()
        with pytest.raises(ckpt.Error, match="another order"):
            run.resume(model, optimizer, scheduler=scheduler)
    assert_same((contents(tmp_path), state_of(model, optimizer)), before)


@pytest.mark.parametrize("then", [lambda run: run.wait(), lambda run: run.save(3, Net()), lambda run: None])
def test_a_background_failure_is_raised_at_the_next_call_or_on_exit(tmp_path, then):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ckpt.Error, match="Step 2 is not saved") as caught:
        try:
            with pytest.warns(ckpt.CheckpointWarning, match="tried again"), ckpt.Run(tmp_path) as run:
                run.save(1, Net())
                run.wait()
                resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
                run.save(2, Net())
                then(run)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.code == "DiskFull"
    assert steps(tmp_path) == [1]


def test_sigterm_is_reported_while_the_run_is_open(tmp_path):
    with ckpt.Run(tmp_path) as run:
        assert not run.stop_requested
        os.kill(os.getpid(), signal.SIGTERM)
        assert run.stop_requested
        assert "Locked" in cli.ckpt("train", "--out", tmp_path, "--train", __file__, "--batch", 1, code=3).stderr
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("done", [2, 4, 5])
@pytest.mark.parametrize(("workers", "own_generator"), [(0, False), (0, True), (1, False)])
def test_a_loader_goes_on_from_anywhere_in_any_epoch(tmp_path, workers, own_generator, done):
    def batches(size=3):
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if own_generator else None
        plain = torch.utils.data.DataLoader(
            Noisy(),
            size,
            True,
            num_workers=workers,
            generator=generator,
            multiprocessing_context="fork" if workers else None,
        )
        return ckpt.ResumableLoader(plain)

    model, seen = Net(), {}
    for attempt in ("calm", "resumed"):
        loader = batches()
        with ckpt.Run(tmp_path) as run:
            step = run.resume(model, loader=loader)
            while loader.epoch < 3:
                for batch in loader:
                    step += 1
                    seen.setdefault(attempt, []).append((batch.tolist(), torch.rand(()).item()))
                    if step == done:
                        run.save(step, model, loader=loader)
    assert seen["resumed"] == seen["calm"][done:]
    with ckpt.Run(tmp_path) as run, pytest.raises(ckpt.Error, match="batch_size"):
        run.resume(model, loader=batches(size=2))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_a_run_on_cuda_saves_what_its_stream_has_yet_to_compute_and_keeps_its_generator(tmp_path):
    model, loaded = (torch.nn.Linear(4096, 4096, device="cuda").requires_grad_(False) for _ in range(2))
    with ckpt.Run(tmp_path) as run, torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(50):
            model.weight.copy_((model.weight @ model.weight).sin() + torch.rand_like(model.weight))
        run.save(1, model)
        expected = model.weight.clone(), torch.rand(9, device="cuda")
        model.weight.zero_()
    torch.cuda.synchronize()
    with ckpt.Run(tmp_path) as run:
        run.resume(loaded)
    assert_same((loaded.weight.data, torch.rand(9, device="cuda")), expected)


def test_a_module_among_the_objects_is_restored_and_its_health_counts(tmp_path):
    model, average = Net(), Net(1)
    with pytest.warns(ckpt.CheckpointWarning, match="unhealthy"), ckpt.Run(tmp_path, keep=1) as run:
        run.save(1, model, average=average)
        average.a.bias.data[0] = float("nan")
        run.save(2, model, average=average)
        with pytest.raises(ckpt.Error, match="by position"):
            run.save(3, model, second=parts()[1])
    with pytest.warns(ckpt.CheckpointWarning, match="Skipped"), ckpt.Run(tmp_path) as run:
        assert run.resume(model, average=average) == 1
    assert_same(state_of(average), state_of(Net(1)))


def test_an_object_that_refuses_its_state_changes_nothing(tmp_path):
    def objects(enabled, shuffle):
        loader = ckpt.ResumableLoader(torch.utils.data.DataLoader(Noisy(), shuffle=shuffle))
        return {"scaler": torch.amp.GradScaler("cpu", enabled=enabled), "loader": loader}

    model = Net(1)
    with ckpt.Run(tmp_path) as run:
        run.save(1, Net(), **objects(False, True))
        with pytest.raises(ckpt.Error) as caught:
            run.resume(model, **objects(True, False))
    assert caught.value.reshaped == ["scaler", "loader"]
    assert_same(state_of(model), state_of(Net(1)))


def test_a_failed_last_save_of_a_run_that_is_never_closed_exits_3(tmp_path):
    script = "import ckpt, sys, torch; run = ckpt.Run(sys.argv[1])\nfor _ in 'ab': run.save(1, torch.nn.Linear(1, 1))"
    assert "StepNotNewer" in python("-c", script, tmp_path, code=3).stderr
