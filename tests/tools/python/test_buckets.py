"""The package on a bucket: alone, sharded, killed, and with a mirror."""

import multiprocessing
import os
import pathlib
import random
import re
import signal
import subprocess
import threading

import numpy as np
import pytest
from support import cli
from support.package import ckpt, python
from support.runs import assert_same_end, steps
from support.s3 import SlowStore, error

torch = cli.need_module("torch")
pytestmark = pytest.mark.frameworks

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from ckpt.dcp import Reader, Writer  # noqa: E402
from support import sharded  # noqa: E402
from support.jobs import on_ranks, refusal  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402


def network(width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, width), nn.Dropout(0.3), nn.Linear(width, width), nn.Linear(width, 1))


def loop(folder, last, model=None, **options):
    model = model or network()
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(1 + (dist.get_rank() if dist.is_initialized() else 0))
    optimizer, kill = torch.optim.AdamW(model.parameters()), options.pop("kill", None)
    wanted = options.pop("step", None)
    with ckpt.Run(folder, save_every=2, **options) as run:
        first = run.resume(model, optimizer, step=wanted)
        for step in range(first + 1, last + 1):
            loss = model(torch.randn(4, 5)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(step, loss=loss)
            if kill and (step, dist.get_rank()) == kill[:2]:
                threading.Timer(kill[2], os.kill, [os.getpid(), signal.SIGKILL]).start()
            if run.due(step):
                run.save(step, model, optimizer)
    return first


def test_saving_loading_and_opening(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, other = network(2500), network(2500)
    nn.init.zeros_(other[2].weight)
    ckpt.save("local.ckpt", model, extra=7)
    ckpt.save(pathlib.Path(bucket / "a") / "b.ckpt", model, extra=7)
    assert bucket.read("a/b.ckpt") == (tmp_path / "local.ckpt").read_bytes() and os.listdir() == ["local.ckpt"]
    for one_pass in (False, True):
        assert ckpt.load(bucket / "a/b.ckpt", other, one_pass=one_pass) == 7
    assert torch.equal(other[2].weight, model[2].weight) and ckpt.validate(bucket / "a/b.ckpt")["ok"]
    with ckpt.open(bucket / "a/b.ckpt") as file:
        assert file["0.bias"].any() and file["0.weight"].any()
        child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(int(not file["2.weight"].any())))
        child.start()
        child.join(60)
        assert child.exitcode == 0
    model[0].bias.data[0] = torch.nan
    assert refusal(ckpt.save, bucket / "a/b.ckpt", model).code == "NonFinite"
    assert ckpt.validate(bucket / "a/b.ckpt")["ok"] and not bucket.uploads("a/b.ckpt")


def test_ctrl_c_ends_the_wait_for_a_store_that_is_down(bucket, proxy):
    def interrupt(request):
        if len(proxy.requests) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return error(503, "SlowDown")

    proxy.decide = interrupt
    with pytest.raises(KeyboardInterrupt):
        ckpt.load(bucket / "a.ckpt")
    assert len(proxy.requests) <= 4


def test_ctrl_c_as_an_upload_begins_is_raised_and_leaves_nothing(bucket, proxy):
    store = proxy.decide = SlowStore("?uploads")
    threading.Thread(target=lambda: store.has_it.wait(60) and os.kill(os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        ckpt.save(bucket / "a.ckpt", {"transposed": torch.ones(4000, 3000).T})
    assert store.events == ["written", "aborted"] and not bucket.keys() and not bucket.uploads("a.ckpt")


def test_a_run_in_a_bucket_resumes_goes_back_and_is_followed(bucket, tmp_path):
    loop(tmp_path / "calm", 10)
    assert [loop(bucket / "run", last, keep=3) for last in (4, 8)] == [0, 4]
    with pytest.warns(ckpt.CheckpointWarning, match="Rolled back"):
        assert loop(bucket / "run", 10, keep=3, step=6) == 6
    assert [int(step) for step in ckpt.follow(bucket / "run")] == [6, 8, 10]
    newest = ckpt.steps(bucket / "run")[-1]
    assert bucket.read(newest.path) == (tmp_path / "calm/step_00000010.ckpt").read_bytes() and "loss" in newest.scores
    assert loop(tmp_path / "continued", 10, continue_from=bucket / "run") == 10


def test_a_slow_mirror_stalls_no_save_and_a_new_machine_goes_on_from_it(bucket, proxy, tmp_path):
    loop(tmp_path / "calm", 12)
    held = threading.Event()
    proxy.decide = lambda request: None if request.method == "GET" or held.wait(60) else error(400, "TheRunHasWaited")
    on_event = lambda event: event["event"] == "saved" and event["step"] == 8 and held.set()  # noqa: E731
    loop(tmp_path / "first", 8, mirror=bucket / "run", on_event=on_event)
    assert loop(tmp_path / "second", 10, mirror=bucket / "run") == 8 and steps(tmp_path / "second") == [8, 10]
    with pytest.warns(ckpt.CheckpointWarning, match="Rolled back"):
        assert loop(tmp_path / "third", 12, mirror=bucket / "run", step=4) == 4
    assert_same_end(tmp_path / "third", tmp_path / "calm")
    assert ckpt.steps(bucket / "run") == [2, 4, 6, 8, 10, 12]


def test_a_new_step_overtakes_the_old_ones_on_their_way_to_the_mirror(bucket, proxy, tmp_path):
    loop(tmp_path, 8)
    arrived, held, order = threading.Event(), threading.Event(), []

    def hold(request):
        if request.method == "PUT" and "step_00000008" in request.target:
            arrived.set()
            held.wait(60)

    proxy.decide = hold
    model = network()
    with ckpt.Run(tmp_path, mirror=bucket / "run", on_event=order.append) as run:
        run.resume(model, torch.optim.AdamW(model.parameters()))
        assert arrived.wait(60)
        run.save(10, model)
        run.wait()
        held.set()
    assert [event["step"] for event in order if event["event"] == "mirrored"] == [8, 10, 6, 4, 2]


def test_a_save_returns_before_the_store_has_taken_any_of_it(bucket, proxy):
    model, held = network(2500), threading.Event()
    with ckpt.Run(bucket / "run") as run:
        run.resume(model)
        proxy.decide = lambda request: None if held.wait(60) else error(400, "TheRunHasWaited")
        run.save(1, model)
        saved = model[2].weight.detach().clone()
        nn.init.zeros_(model[2].weight)
        held.set()
    assert torch.equal(torch.from_numpy(ckpt.open(bucket / "run")["2.weight"]), saved)


def with_fsdp(width):
    model = network(width)
    for module in (model[2], model):
        fully_shard(module, mesh=sharded.mesh_of(dist.get_world_size()))
    return model


def save_and_load(url, local):
    model, other = with_fsdp(4100), with_fsdp(4100)
    for path in (local, url):
        ckpt.save(path, model)
    dcp.save(model.state_dict(), storage_writer=Writer(f"{url}.dcp"))
    with ckpt.Run(f"{url}.run") as run:
        run.save(1, model)
    for load in (
        lambda: ckpt.load(f"{url}.run/step_00000001.ckpt", other),
        lambda: ckpt.load(url, other),
        lambda: dcp.load(other.state_dict(), storage_reader=Reader(f"{url}.dcp")),
    ):
        other[2].weight.data.zero_()
        load()
        assert torch.equal(other[2].weight.full_tensor(), model[2].weight.full_tensor())


@pytest.mark.slow
def test_each_rank_uploads_its_own_parts_of_the_one_file(bucket, proxy, tmp_path):
    on_ranks(3, save_and_load, bucket / "a.ckpt", tmp_path / "a.ckpt", environment=bucket.variables | proxy.variables)
    assert bucket.read("a.ckpt") == (tmp_path / "a.ckpt").read_bytes()
    parts = [request for request in proxy.requests if "a.ckpt?partNumber" in request.target]
    assert len(parts) >= 4 and max(int(one.headers["content-length"]) for one in parts) <= 18 * 2**20


def fail_to_save(url):
    return refusal(ckpt.save, url, with_fsdp(4100)).message


@pytest.mark.slow
@pytest.mark.parametrize("slow", [1, 2, 3, 4])
def test_a_failed_upload_is_aborted_only_once_no_ranks_part_can_land(bucket, proxy, slow):
    store = proxy.decide = SlowStore(f"partNumber={slow}", failing="partNumber")
    variables = bucket.variables | proxy.variables | {"AWS_MAX_ATTEMPTS": "1"}
    assert all("InternalError" in one for one in on_ranks(2, fail_to_save, bucket / "a.ckpt", environment=variables))
    assert store.events == ["written", "aborted"] and not bucket.uploads("a.ckpt")


def fsdp_loop(folder, last, place, kill=None):
    os.chdir(place)
    return loop(folder, last, with_fsdp(1700), keep=2, kill=kill)


@pytest.mark.slow
@pytest.mark.parametrize("failing", [False, True])
def test_an_fsdp_loop_that_is_killed_at_random_and_moved_ends_as_a_local_one(bucket, proxy, tmp_path, failing):
    on_ranks(2, fsdp_loop, "calm", 20, tmp_path)
    if failing:
        proxy.fail_one_in_ten()
    dice, variables = random.Random(3), bucket.variables | proxy.variables
    for step in (6, 12, None):
        (place := tmp_path / str(step)).mkdir()
        kill = step and (step, dice.randrange(2), dice.random() / 4)
        ended = on_ranks(2, fsdp_loop, bucket / "run", 20, place, kill, environment=variables, lost="any")
        assert (ended is None if kill else 6 <= ended[0] < 20) and not os.listdir(place)
    assert not failing or proxy.faults > 5
    cli.ckpt("copy", bucket / "run", tmp_path / "fetched")
    assert_same_end(tmp_path / "fetched", tmp_path / "calm")
    assert len(bucket.keys()) == 3


@pytest.mark.slow
def test_the_examples_of_the_storage_page_run_as_written(bucket, text, tmp_path):
    page = (cli.ROOT / "docs/storage.md").read_text().replace("s3://my-bucket/", bucket / "")
    (tmp_path / "book.txt").write_bytes(text.read_bytes())
    for folder in ("first", "second"):
        (tmp_path / folder).mkdir()
        python("-c", "".join(re.findall(r"```python\n(.*?)```", page, re.S)), cwd=tmp_path / folder)
        assert steps(tmp_path / folder / "runs/b")[-1] == 300
    shell = f'ckpt() {{ "{cli.CKPT}" "$@"; }}\n' + "".join(re.findall(r"```sh\n(.*?)```", page, re.S))
    subprocess.run(["bash", "-ec", shell], cwd=tmp_path, check=True)
