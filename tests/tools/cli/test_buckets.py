"""The commands on a bucket, `copy`, and a trainer with a mirror."""

import json
import os
import random
import shutil
import signal
import time

import pytest
from support import cli
from support.cli import ckpt
from support.runs import TINY, assert_same_end, contents, events, marker, start, step_file, steps, train, wait_for
from support.s3 import error

HEAD = "ckpt-head.json"


def listed(run):
    return json.loads(ckpt("list", run, "--json").stdout)


def steps_in(run):
    return [one["step"] for one in listed(run)["steps"]]


@pytest.fixture(scope="module")
def recipe(text):
    return [*TINY, "--train", text, "--val", text, "--val-every", 10, "--val-batches", 1, "--save-every", 10]


@pytest.fixture(scope="module")
def calm(tmp_path_factory, recipe):
    out = tmp_path_factory.mktemp("calm")
    train(out, *recipe, "--steps", 60)
    return out


def assert_ends_as(run, local, tmp_path):
    ckpt("copy", run, tmp_path / "fetched")
    assert_same_end(tmp_path / "fetched", local)


def test_every_command_reads_and_writes_a_bucket_and_leaves_nothing_on_the_disk(
    bucket, recipe, calm, text, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    run = bucket / "runs/a"
    bucket.write("data/1.txt", text.read_bytes())
    finished = train(
        run, *[bucket / "data/*.txt" if one == text else one for one in recipe], "--steps", 60
    ).stdout.split()[-1]
    assert bucket.read(ckpt("latest", run).stdout.strip()) == step_file(calm, 60).read_bytes()
    assert "finished" in train(run).stdout
    assert listed(bucket / "runs")["state"] == "finished" and steps_in(run) == steps(calm)
    for arguments in (["stats", "--json"], ["cat", "wte.weight"], ["generate", "--tokens", 5], ["eval", "--val", text]):
        ours, theirs = (
            ckpt(arguments[0], one, *arguments[1:], text=False).stdout for one in (finished, step_file(calm, 60))
        )
        assert ours.splitlines()[-1].partition(b".ckpt")[2] == theirs.splitlines()[-1].partition(b".ckpt")[2]
        assert ours == theirs or b".ckpt" in ours
    assert [one["step"] for one in cli.validate(run)] == steps(calm)
    ckpt("diff", run, calm)
    ckpt("why", run)
    ckpt("report", run, "-o", bucket / "page.html")
    assert b"Finished at step 60" in bucket.read("page.html")
    ckpt("average", run, "--last", 2, "-o", bucket / "mean.ckpt")
    ckpt("edit", run, bucket / "wider.ckpt", "--resize", "wte.weight=300")
    train(bucket / "tuned", "--init", bucket / "mean.ckpt", "--train", text, "--batch", 2, "--seq", 8, "--steps", 2)
    train(bucket / "tuned", "--init", bucket / "mean.ckpt", "--steps", 3)
    for taken in (ckpt("latest", run).stdout.strip(), f"{run}/{HEAD}", f"{run}/step_00000070.ckpt"):
        assert "belongs to the run" in ckpt("convert", calm, taken, "--force", code=3).stderr
    assert not os.listdir()
    assert b"made-up" not in bucket.read(f"runs/a/{HEAD}")


@pytest.mark.parametrize("target", ["safetensors", "torch", "hf", "llmc"])
def test_a_foreign_format_is_the_same_in_a_bucket(bucket, calm, tmp_path, target):
    for place in (tmp_path / "out", bucket / "out", bucket / "out"):
        ckpt("convert", calm, place, "--to", target, "--allow-lossy", "--force")
    local = {str(name): data for name, data in contents(tmp_path).items()}
    assert {key: bucket.read(key) for key in bucket.keys()} == local  # noqa: SIM118
    ckpt("diff", bucket / "out", tmp_path / "out")
    assert "0 copied" in ckpt("copy", tmp_path / "out", bucket / "out").stdout
    ckpt("copy", bucket / "out", f"{tmp_path}/back/")
    assert {str(name): data for name, data in contents(tmp_path / "back").items()} == local


def test_the_reference_samples_read_from_a_bucket_as_from_a_disk(bucket, shared):
    samples = [path for path in (shared / "foreign").iterdir() if path.name != "expected.json"]
    for name, data in contents(shared / "foreign").items():
        bucket.write(str(name), data)
    assert len(samples) > 5
    for path in samples:
        ours, theirs = (ckpt("validate", one, "--json", code=None).stdout for one in (bucket / path.name, path))
        assert ours.replace(bucket / path.name, str(path)) == theirs


def test_shards_and_plans_may_be_in_a_bucket(bucket, shared, text, tmp_path):
    for place in (bucket / "a.bin", tmp_path / "a.bin"):
        ckpt("tokenize", text, "--tokenizer", shared / "llmc/tokenizer.bin", "-o", place)
    assert bucket.read("a.bin") == (tmp_path / "a.bin").read_bytes()
    bucket.write("plan", plan := b'{"storages":[{"name":"w","role":"trainable","dtype":"f32","shape":[3]}]}')
    assert ckpt("layout", bucket / "plan").stdout == ckpt("layout", "-", input=plan.decode()).stdout


def test_a_folder_with_other_objects_is_not_replaced(bucket, calm):
    bucket.write("out/notes.txt", b"mine")
    assert (
        "notes.txt" in ckpt("convert", calm, bucket / "out", "--to", "hf", "--weights-only", "--force", code=3).stderr
    )
    assert bucket.keys() == ["out/notes.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["bucket", "failing bucket", "mirror", "failing mirror"])
def test_a_trainer_that_is_killed_at_random_and_moved_ends_as_a_local_one(bucket, proxy, recipe, tmp_path, way):
    recipe = [*recipe, "--steps", 300, "--keep", 2, "--keep-best", 1]
    train(tmp_path / "calm", *recipe)
    if "failing" in way:
        proxy.fail_one_in_ten()
    dice, place = random.Random(1), ["run", "--mirror", bucket / "run"] if "mirror" in way else [bucket / "run"]
    for life in range(5):
        (folder := tmp_path / str(life)).mkdir()
        last = len(proxy.requests) + dice.randrange(25, 60)
        with start(*place, *recipe, cwd=folder) as process:
            while len(proxy.requests) < last and process.poll() is None:
                time.sleep(0.001)
            process.kill()
            assert process.wait() in (0, -signal.SIGKILL), process.stderr.read()
    train(*place, *recipe, cwd=tmp_path)
    assert "failing" not in way or proxy.faults > 10
    proxy.decide = lambda request: None
    assert_ends_as(bucket / "run", tmp_path / "calm", tmp_path)
    assert steps(tmp_path / "fetched") == steps(tmp_path / "calm") and events(tmp_path / "fetched", "resumed")
    assert len([key for key in bucket.keys() if key.endswith(".ckpt")]) == len(steps(tmp_path / "calm"))  # noqa: SIM118


def test_a_restarted_trainer_takes_over_at_once_and_the_old_one_stops(bucket, proxy, recipe, calm, tmp_path):
    with start(bucket / "run", *recipe, "--steps", 10**6) as old:
        proxy.decide = lambda request: old.send_signal(signal.SIGSTOP) if "step_00000030" in request.target else None
        os.waitpid(old.pid, os.WUNTRACED)
        proxy.decide = lambda request: None
        assert (listed(bucket / "run")["state"], listed(bucket / "run")["live"]) == ("unknown", None)
        train(bucket / "run", "--steps", 60)
        old.send_signal(signal.SIGCONT)
        assert old.wait(60) == 3 and b"taken this run over" in old.stderr.read()
    assert_ends_as(bucket / "run", calm, tmp_path)
    assert len(bucket.keys()) == len(steps(calm)) + 1


def test_an_upload_that_a_dead_writer_left_is_cleared(bucket, proxy, text):
    recipe = [*TINY, "--vocab", 60_000, "--train", text, "--steps", 1]
    with start(bucket / "run", *recipe) as process:
        proxy.decide = lambda request: process.kill() if "partNumber=2" in request.target else None
        assert process.wait() == -signal.SIGKILL
    proxy.decide = lambda request: None
    [name] = json.loads(bucket.read(f"run/{HEAD}"))["uploads"]
    assert bucket.uploads(f"run/{name}")
    train(bucket / "run", *recipe)
    assert not bucket.uploads(f"run/{name}") and len(bucket.keys()) == 2


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_store_that_ignores_a_condition_is_refused(bucket, proxy, recipe, header):
    def ignore(request):
        if request.method == "PUT" and header.lower() in request.headers:
            bucket.write(f"run/{HEAD}", request.body)
            return 200, {"ETag": bucket.client.head_object(Bucket=bucket.name, Key=f"run/{HEAD}")["ETag"]}, b""

    proxy.decide = ignore
    assert f"ignores {header}," in train(bucket / "run", *recipe, "--steps", 1, code=3).stderr


def test_rollback_pruning_and_damage_in_a_bucket(bucket, calm, tmp_path):
    run = bucket / "run"
    ckpt("copy", calm, run)
    ckpt("rollback", run, 30)
    assert steps_in(run) == [10, 20, 30] and len(bucket.keys()) == 7
    newest = ckpt("latest", run).stdout.strip()
    data = bytearray(bucket.read(newest))
    data[len(data) // 2] ^= 1
    bucket.write(newest, data)
    assert "Skipped step 30" in train(run).stderr
    assert_ends_as(run, calm, tmp_path)
    bucket.write("run/notes.txt", b"mine")
    assert json.loads(ckpt("prune", run, "--keep", 2, "--keep-best", 0, "--json").stdout)["steps"] == [10, 20, 30, 40]
    assert steps_in(run) == [50, 60] and len(bucket.keys()) == 4


def test_a_run_that_another_program_has_copied_is_read_and_never_begun_anew(bucket, calm, recipe, tmp_path):
    for name, data in contents(calm).items():
        bucket.write(f"uploaded/{name}", data)
    assert "`ckpt copy`" in train(bucket / "uploaded", *recipe, "--steps", 70, code=3).stderr
    ckpt("copy", bucket / "uploaded", bucket / "run")
    (tmp_path / "run").mkdir()
    for key in bucket.keys("run/"):
        (tmp_path / key).write_bytes(bucket.read(key))
    assert "`ckpt copy`" in train(tmp_path / "run", *recipe, "--steps", 70, code=3).stderr
    assert_ends_as(tmp_path / "run", calm, tmp_path)


def test_copying_a_run_skips_what_is_there_and_leaves_out_damage(calm, tmp_path):
    run, backup = shutil.copytree(calm, tmp_path / "run"), tmp_path / "backup"
    cli.flip(step_file(run, 20), 9000)
    done = ckpt("copy", run, backup, code=1)
    assert "DigestMismatch" in done.stderr and steps(backup) == [10, 30, 40, 50, 60]
    assert "1 copied, 5 there already" in ckpt("copy", calm, backup).stdout
    assert contents(backup) == contents(calm)
    cli.flip(step_file(backup, 30), 9000)
    assert "1 copied, 5 there already" in ckpt("copy", calm, backup, "--force").stdout and cli.validate(backup)
    train(backup, "--steps", 70)
    assert "is ahead" in ckpt("copy", calm, backup).stderr and steps(backup)[-1] == 70


def test_a_copy_replaces_neither_another_run_nor_another_file(calm, finished, tmp_path):
    other = shutil.copytree(finished, tmp_path / "other")
    assert "another run" in ckpt("copy", calm, other, code=3).stderr
    assert "the run itself" in ckpt("copy", other, f"{other}/../other/", code=2).stderr
    ckpt("rollback", emptied := shutil.copytree(calm, tmp_path / "emptied"), 0)
    assert "another run" in ckpt("copy", emptied, other, code=3).stderr
    (emptied / "rollbacks.jsonl").unlink()
    assert "is ahead" in ckpt("copy", emptied, other).stderr
    assert contents(other) == contents(finished)
    ckpt("copy", step_file(calm, 10), f"{tmp_path}/new/")
    assert "is no run" in ckpt("copy", calm, tmp_path, code=3).stderr
    assert "--force" in ckpt("copy", step_file(calm, 20), step_file(tmp_path / "new", 10), code=3).stderr
    cli.flip(step_file(tmp_path / "new", 10), 9000)
    ckpt("copy", step_file(calm, 10), tmp_path / "new", "--force")
    assert step_file(tmp_path / "new", 10).read_bytes() == step_file(calm, 10).read_bytes()


def test_copying_a_live_run_gives_one_that_goes_on(recipe, tmp_path):
    with start(tmp_path / "run", *recipe, "--steps", 10**6, "--keep", 1) as process:
        try:
            wait_for(tmp_path / "run/log.jsonl", process)
            while not list((tmp_path / "run").glob("DONE_????????")):
                time.sleep(0.01)
            for _ in range(5):
                ckpt("copy", tmp_path / "run", tmp_path / "copy")
        finally:
            process.kill()
    last = steps(tmp_path / "copy")[-1] + 10
    train(tmp_path / "copy", "--steps", last)
    train(tmp_path / "calm", *recipe, "--steps", last)
    assert_same_end(tmp_path / "copy", tmp_path / "calm")


def test_a_mirror_that_lags_never_undoes_a_rollback(recipe, tmp_path):
    run, mirror = tmp_path / "run", ["--mirror", tmp_path / "mirror"]
    train(run, *mirror, *recipe, "--steps", 60)
    ckpt("rollback", run, 20)
    ckpt("prune", run)
    assert "Resumed from step 20" in train(run, *mirror, "--steps", 40, "--lr", 0.01, "--allow-change").stderr
    assert steps(tmp_path / "mirror") == [10, 20, 30, 40]
    train(tmp_path / "elsewhere", *mirror)
    assert_same_end(tmp_path / "elsewhere", run)
    ckpt("rollback", tmp_path / "mirror", 10)
    assert "was rolled back" in ckpt("copy", run, tmp_path / "mirror", code=1).stderr
    assert "Resumed from step 10" in train(run, *mirror, "--allow-change").stderr
    train(tmp_path / "elsewhere", *mirror, "--steps", 60)
    ckpt("rollback", run, 40)  # its newest
    assert "Resumed from step 40" in train(run, *mirror, "--steps", 50).stderr
    (tmp_path / "mirror/ROLLBACK").write_text('{"step":30,"folder":"rollback_0009"}')  # a kill has cut it short
    assert "Resumed from step 30" in train(run, *mirror).stderr
    assert "Resumed from step 50" in train(run, *mirror).stderr and steps(tmp_path / "mirror")[-1] == 50


def test_an_old_disk_gives_up_its_steps_of_a_branch_that_was_left(recipe, tmp_path):
    old, new, mirror = tmp_path / "old", tmp_path / "new", ["--mirror", tmp_path / "mirror"]
    train(old, *mirror, *recipe, "--steps", 10)
    train(old, "--steps", 25)
    train(new, *mirror, "--steps", 40, "--lr", 0.01, "--allow-change")
    train(old, *mirror)
    assert steps(old) == [10, 40] and steps(tmp_path / "mirror") == [10, 20, 30, 40]
    assert step_file(tmp_path / "mirror", 20).read_bytes() == step_file(new, 20).read_bytes()


def test_a_mirror_that_makes_no_sense_stops_only_a_run_without_steps(bucket, recipe, calm, tmp_path):
    ckpt("copy", calm, bucket / "run")
    bucket.client.delete_object(Bucket=bucket.name, Key=f"run/{HEAD}")
    assert (
        f"but no {HEAD}" in train(tmp_path / "new", "--mirror", bucket / "run", *recipe, "--steps", 10, code=3).stderr
    )
    bucket.write(f"run/{HEAD}", b"{")
    run = shutil.copytree(calm, tmp_path / "run")
    assert "goes on from its own" in train(run, "--mirror", bucket / "run", "--steps", 70).stderr


def test_a_command_with_nothing_to_write_takes_no_run_over(bucket, calm, tmp_path):
    ckpt("copy", calm, bucket / "run")
    stale = shutil.copytree(calm, tmp_path / "stale")
    step_file(stale, 60).unlink()
    marker(stale, 60).unlink()
    head = bucket.read(f"run/{HEAD}")
    assert "has no step 99" in ckpt("rollback", bucket / "run", 99, code=1).stderr
    assert "is ahead" in ckpt("copy", stale, bucket / "run").stderr
    assert bucket.read(f"run/{HEAD}") == head


def test_a_resume_takes_the_newest_usable_step_of_either(recipe, calm, tmp_path):
    run, mirror = shutil.copytree(calm, tmp_path / "run"), shutil.copytree(calm, tmp_path / "mirror")
    for folder, step in ((run, 60), (run, 50), (mirror, 60)):
        cli.flip(step_file(folder, step), 9000)
    assert "Resumed from step 50" in train(run, "--mirror", mirror).stderr
    assert_same_end(run, calm)
    cli.validate(mirror)
    for step in steps(mirror):
        cli.flip(step_file(mirror, step), 9000)
    assert "none is usable" in train(tmp_path / "new", "--mirror", mirror, *recipe, "--steps", 60, code=1).stderr


def test_another_runs_mirror_is_refused(finished, calm, tmp_path):
    other = shutil.copytree(finished, tmp_path / "other")
    assert "another run" in train(shutil.copytree(calm, tmp_path / "run"), "--mirror", other, code=3).stderr
    assert contents(other) == contents(finished)


def test_a_mirror_that_is_down_stalls_nothing_and_catches_up(bucket, proxy, recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    run, recipe = tmp_path / "run", [*recipe, "--mirror", bucket / "run", "--keep", 2]
    proxy.decide = lambda request: error(503, "SlowDown")
    assert "must not begin anew" in train(run, *recipe, "--steps", 10, code=3).stderr
    train(run, *recipe[:-4], "--steps", 10)
    assert "may lack the last steps" in train(run, *recipe, "--steps", 30).stderr and steps(run) == [20, 30]
    with start(run, *recipe, "--steps", 10**6) as process:
        try:
            for kind, count in (("mirror_failed", 3), ("mirror_recovered", 1)):
                while (run / "events.jsonl").read_text().count(kind) < count:
                    assert process.poll() is None
                    time.sleep(0.01)
                proxy.decide = lambda request: None
        finally:
            process.terminate()
        assert process.wait(60) == 143
    assert steps_in(bucket / "run") == steps(run) and listed(bucket / "run")["state"] == "stopped"
