import re
import subprocess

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


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (cli.ROOT / "docs" / page).read_text(), re.S)


@pytest.mark.slow
def test_the_tutorials_run_ends_with_the_weights_of_its_plain_loop(tmp_path):
    torch = cli.need_module("torch")
    start, plain, loop, use = blocks("tutorial.md")
    python("-c", start + plain, cwd=tmp_path)
    python("-c", start + loop, cwd=tmp_path)
    cli.ckpt("rollback", tmp_path / "runs/first", 75)
    assert python("-c", start + loop + use, cwd=tmp_path).stdout == "[75, 100]\n"
    shell = f'ckpt() {{ "{cli.CKPT}" "$@"; }}\n' + blocks("tutorial.md", "sh")[0]
    subprocess.run(["bash", "-ec", shell], cwd=tmp_path, check=True)
    ours, theirs = (torch.load(tmp_path / name)["model"] for name in ("final.pt", "last.pt"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "runs"),
    [
        ("transformers", {"out": [20, 30]}),
        ("lightning", {"runs/task": [40, 50], "runs/fabric": [20, 30]}),
        ("accelerate", {"runs/accelerated": [25, 30]}),
    ],
)
def test_a_frameworks_examples_run_as_written_and_again(tmp_path, framework, runs):
    cli.need_module(framework)
    for _ in range(2):
        python("-c", "".join(blocks(f"{framework}.md")), cwd=tmp_path)
        assert {run: steps(tmp_path / run) for run in runs} == runs
    if framework == "accelerate":
        first, second = (tmp_path / name for name in ("runs/accelerated", "project/checkpoints/checkpoint_5"))
        assert cli.cat(first, "0.weight") == cli.cat(second, "0.weight")
