import re

import pytest
from support import cli
from support.package import TORCHRUN, python
from support.runs import steps

pytestmark = pytest.mark.frameworks


def test_the_readmes_example_runs_as_written_and_again(tmp_path):
    cli.need_module("torch")
    [example] = re.findall(r"```python\n(.*?)```", (cli.ROOT / "README.md").read_text(), re.S)
    for _ in range(2):
        python("-c", example, cwd=tmp_path)
        assert steps(tmp_path / "runs/a") == [800, 900, 1000]


@pytest.mark.slow
def test_the_sharded_examples_run_as_written_and_go_on_with_other_ranks(tmp_path):
    cli.need_module("torch")
    page = (cli.ROOT / "docs/sharded.md").read_text()
    loop, *others = re.findall(r"```python\n(.*?)```", page, re.S)
    head, ending = loop.split("dist.destroy_process_group")
    (tmp_path / "train.py").write_text(loop)
    (tmp_path / "all.py").write_text(head + "".join(others) + "dist.destroy_process_group" + ending)
    python(*TORCHRUN, "train.py", cwd=tmp_path)
    assert steps(tmp_path / "runs/fsdp") == [40, 60]
    cli.ckpt("rollback", tmp_path / "runs/fsdp", 40)
    assert "derived anew" in python(*TORCHRUN, "--nproc-per-node", 3, "all.py", cwd=tmp_path).stderr
    assert len((tmp_path / "runs/fsdp/log.jsonl").read_text().splitlines()) == 40 + 14  # for the 320 samples left
    for name in ("model.ckpt", "step-100.ckpt"):
        cli.ckpt("validate", tmp_path / name)


@pytest.mark.slow
def test_the_examples_of_looking_after_a_run_work_as_written(tmp_path):
    cli.need_module("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    examples = re.findall(r"```python\n(.*?)```", (cli.ROOT / "docs/monitoring.md").read_text(), re.S)
    given = """
import sys, ckpt, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.AdamW(model.parameters())
losses = iter([5, 1, 4, 2, 3, *range(10, 99)])
train_one_step, evaluate = lambda: 0.5, lambda model: next(losses)
"""
    shown = python("-c", given + "".join(examples), cwd=tmp_path).stdout
    assert steps(tmp_path / "runs/a") == [1000, 2000, 3000, 4000, 4500, 5000]
    assert [int(line.split()[0]) for line in shown.splitlines()[-6:]] == steps(tmp_path / "runs/a")
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(one.step, one.value > 0) for one in board.Scalars("checkpoint/seconds")] == [(1, True)]
