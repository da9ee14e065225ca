"""What a Run keeps, when a save is due, and what it tells of itself."""

import datetime
import logging
import os
import shutil
import signal
import sys
import time

import pytest
from support import cli
from support.package import ckpt
from support.runs import contents, events, log, step_file, steps

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("error::ckpt.CheckpointWarning")]
torch = cli.need_module("torch")

SCORES = [5, 1, 4, 2, 9, 3, float("nan"), 8, 7, 6]


def model_at(step):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, step)
    return model


def go(folder, until=10, late=False, **policy):
    with ckpt.Run(folder, **policy) as run:
        for step in range(run.resume(model_at(0)) + 1, until + 1):
            calls = [lambda: run.log(step, val={"loss": SCORES[step - 1]}), lambda: run.save(step, model_at(step))]  # noqa: B023
            for call in reversed(calls) if late else calls:
                call()
    return folder


@pytest.mark.parametrize("late", [False, True], ids=["scored before the save", "after it"])
@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        ({"keep": 2, "keep_every": 3, "keep_best": 2, "best": "val.loss"}, [2, 3, 4, 6, 9, 10]),
        ({"keep": 1, "best": "val.loss", "best_mode": "max"}, [5, 10]),
        ({"keep_every": 3}, list(range(1, 11))),
    ],
)
def test_the_same_steps_stay_whether_or_not_the_run_is_interrupted(tmp_path, policy, kept, late):
    assert steps(go(tmp_path / "calm", late=late, **policy)) == kept
    for until in (2, 5, 10):
        go(tmp_path / "run", until, late, **policy)
    assert steps(tmp_path / "run") == kept


def test_the_score_of_the_last_step_counts_although_no_save_follows(tmp_path):
    with ckpt.Run(go(tmp_path, 3, keep=1, best="val.loss"), keep=1, best="val.loss") as run:
        run.log(run.resume(model_at(0)), val={"loss": 0})
    assert steps(tmp_path) == [3]


def test_a_score_that_is_never_logged_is_pointed_out_once(tmp_path):
    with pytest.warns(ckpt.CheckpointWarning, match="no val_loss") as heard:
        go(tmp_path, keep=2, best="val_loss")
    assert len(heard) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"keep_best": 2},
        {"best": "loss", "best_mode": "lowest"},
        {"best": "x" * 201},
        {"keep_every": -1},
        {"save_every": "10 minutes or so"},
        {"save_every": "-1m"},
        {"save_every": 1.5},
        {"stop_on": "SIGKILL"},
        {"stop_on": ["TREM"]},
        {"on_event": "print"},
    ],
)
def test_a_policy_that_makes_no_sense_is_refused_before_the_folder_is_made(tmp_path, options):
    with pytest.raises(ckpt.Error, match="BadUsage"):
        ckpt.Run(tmp_path / "run", **options)
    assert not os.listdir(tmp_path)


def due_steps(run, until=10):
    due = []
    for step in range(run.resume(model_at(0)), until + 1):
        run.log(step, loss=[9, *SCORES][step])
        if run.due(step):
            due.append(step)
            run.save(step, model_at(step))
            run.wait()
    return due


@pytest.mark.parametrize(
    ("policy", "due"),
    [
        ({}, []),
        ({"save_every": 4, "keep_every": 5, "best": "loss"}, [4, 5, 8, 10]),
        ({"save_every": "4"}, [4, 8]),
        ({"save_every": "1h", "keep_every": 5, "keep_best": 2, "best": "loss"}, [1, 2, 3, 4, 5, 10]),
    ],
)
def test_a_save_is_due_by_steps_and_without_those_at_a_good_score(tmp_path, policy, due):
    with ckpt.Run(tmp_path, **policy) as run:
        assert due_steps(run) == due
    with ckpt.Run(tmp_path, **policy) as run:
        assert due_steps(run) == []


@pytest.mark.parametrize("interval", ["0.5s", datetime.timedelta(seconds=0.5)])
def test_a_save_is_due_once_its_time_has_passed_and_until_it_is_made(tmp_path, interval):
    with ckpt.Run(tmp_path, save_every=interval) as run:
        run.resume(model_at(0))
        for step in (1, 3):
            began = time.monotonic()
            run.save(step, model_at(step))
            while not run.due(step + 1):
                time.sleep(0.01)
            assert time.monotonic() - began >= 0.5 and run.due(step + 1)


@pytest.mark.parametrize("names", [signal.SIGUSR1, "USR1", ["SIGUSR1", signal.SIGINT]])
def test_a_named_signal_makes_a_save_due_and_is_given_back(tmp_path, names):
    before = [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM)]
    with ckpt.Run(tmp_path / "a", stop_on=names) as run, ckpt.Run(tmp_path / "b", stop_on=signal.SIGUSR2) as other:
        run.resume(model_at(0))
        assert not run.due(1) and signal.getsignal(signal.SIGTERM) == before[2]
        signal.raise_signal(names[-1] if isinstance(names, list) else signal.SIGUSR1)
        assert run.due(1) and run.stop_requested and not other.stop_requested
    assert [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM)] == before
    assert events(tmp_path / "a", "stopped")


@pytest.mark.parametrize("step", [2, "best"])
def test_a_resume_goes_back_as_a_rollback_does(tmp_path, step):
    shutil.copytree(go(tmp_path / "ours", 5, best="val.loss"), tmp_path / "theirs")
    cli.ckpt("rollback", tmp_path / "theirs", 2)
    model = model_at(0)
    with ckpt.Run(tmp_path / "ours", best="val.loss") as run:
        with pytest.warns(ckpt.CheckpointWarning, match="Rolled back to step 2"):
            assert run.resume(model, step=step) == model.weight.item() == 2
        ours, theirs = (
            {str(key): data for key, data in contents(tmp_path / name).items()} for name in ("ours", "theirs")
        )
        assert ours.pop("rollbacks.jsonl").split(b",")[0] == theirs.pop("rollbacks.jsonl").split(b",")[0]  # but its ID
        assert ours | {"events.jsonl": 0} == theirs | {"events.jsonl": 0}
        run.save(3, model)
    assert steps(tmp_path / "ours") == [1, 2, 3] and len(log(tmp_path / "ours")) == 2


def test_a_step_that_is_absent_damaged_or_does_not_fit_moves_nothing(tmp_path):
    cli.flip(step_file(go(tmp_path, 4), 3), 4096)
    before = contents(tmp_path)
    trials = [
        (7, model_at(0), "steps: 1, 2, 3, 4"),
        (3, model_at(0), "DigestMismatch"),
        ("best", model_at(0), "no score"),
    ]
    for step, model, words in [*trials, (2, torch.nn.Linear(2, 2), "PlanMismatch"), ("last", model_at(0), "BadUsage")]:
        with ckpt.Run(tmp_path) as run, pytest.raises(ckpt.Error, match=words):
            run.resume(model, step=step)
    assert contents(tmp_path) == before


def test_each_save_is_an_event_that_reaches_the_file_the_callback_and_logging(tmp_path, caplog):
    heard, began = [], time.time()
    with caplog.at_level(logging.INFO, "ckpt"):
        go(tmp_path / "run", 2, on_event=heard.append)
    assert [(event["event"], event["step"]) for event in heard] == [("saved", 1), ("saved", 2), ("finished", 2)]
    assert heard == cli.json_lines((tmp_path / "run/events.jsonl").read_text())
    assert heard == [record.event for record in caplog.records if record.name == "ckpt"]
    assert all(began - 1 <= event["time"] <= time.time() + 1 for event in heard)
    for event in heard[:2]:
        assert event["bytes"] == step_file(tmp_path / "run", event["step"]).stat().st_size
        assert 0 < event["stall"] <= event["seconds"]


def test_a_callback_that_raises_costs_no_save(tmp_path):
    with pytest.warns(ckpt.CheckpointWarning, match="ZeroDivisionError"):
        go(tmp_path, 3, on_event=lambda event: 1 / 0)
    assert steps(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize(
    ("leave", "ending"), [(lambda: 1 / 0, "failed"), (lambda: sys.exit(0), "finished"), (lambda: sys.exit(2), "failed")]
)
def test_how_the_block_was_left_is_the_last_event(tmp_path, leave, ending):
    with pytest.raises((ZeroDivisionError, SystemExit)), ckpt.Run(tmp_path) as run:
        run.save(1, model_at(1))
        leave()
    assert cli.json_lines((tmp_path / "events.jsonl").read_text())[-1]["event"] == ending


@pytest.mark.parametrize("odd", ["a\udc80", {"\udc80": 1}, 10**400], ids=["text", "key", "number"])
def test_an_odd_value_beside_a_score_does_not_hide_it(tmp_path, odd):
    with ckpt.Run(tmp_path, keep=1, best="loss") as run:
        run.resume(model_at(0))
        for step in (1, 2, 3):
            run.log(step, loss=abs(step - 2), odd=odd)
            run.save(step, model_at(step))
    assert steps(tmp_path) == [2, 3]
