"""Training under mpirun: the same bytes on any number of ranks, and no half-made step when one of them fails."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import CKPT, command, need, validate
from support.mpi import LAUNCHER, TRANSPORTS
from support.runs import TINY, assert_same_end, events, marker, step_file, steps, train, wait_for

pytestmark = pytest.mark.skipif("CKPT_SANITIZED" in os.environ, reason="a sanitized program takes no preloaded library")
need(shutil.which("mpirun"), "Open MPI is not installed")


def job(ranks, out, *flags, transport="memory", before=(), grace=0, **faults):
    preload = {"LD_PRELOAD": CKPT.parent / "tests/libfaults.so"} | faults if faults else {}
    exports = [word for name, value in preload.items() for word in ("-x", f"{name}={value}")]
    options = [*TRANSPORTS[transport], "--mca", "odls_base_sigkill_timeout", str(grace), *exports, "-n", str(ranks)]
    return [*LAUNCHER, *options, *before, *command("train", "--out", out, *flags)]


def mpi(*arguments, code=0, **options):
    done = subprocess.run(job(*arguments, **options), capture_output=True, text=True, timeout=300)
    assert code is None or done.returncode == code, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def flags(text):
    recipe = ["--accumulate", 5, "--clip", 1, "--weight-decay", 0.1, "--warmup", 2, "--schedule", "cosine"]
    along_the_way = ["--val", text, "--val-every", 2, "--val-batches", 3, "--sample-every", 3, "--save-every", 2]
    return [*TINY, "--train", text, *recipe, "--horizon", 8, "--freeze", "h.0.attn.*", *along_the_way]


@pytest.fixture(scope="module")
def alone(tmp_path_factory, flags):
    out = tmp_path_factory.mktemp("alone")
    train(out, *flags, "--steps", 8)
    return out


def test_ranks_upload_the_file_of_one_process(bucket, text, tmp_path):
    flags = [*TINY, "--vocab", 100_000, "--train", text, "--accumulate", 3, "--save-every", 1]
    train(tmp_path / "alone", *flags, "--steps", 2)
    mpi(3, bucket / "run", *flags, "--steps", 1)
    mpi(2, tmp_path / "mirrored", "--mirror", bucket / "run", "--steps", 2)
    assert_same_end(tmp_path / "mirrored", tmp_path / "alone")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_run_that_changes_its_ranks_ends_in_the_file_of_one_process(flags, alone, tmp_path, transport):
    for ranks, total in [(1, 1), (4, 4), (2, 7), (3, 8)]:
        shown = mpi(ranks, tmp_path, *flags, "--steps", total, transport=transport).stdout
        assert shown.count("Finished") == 1 and "\x1b" not in shown
    assert_same_end(tmp_path, alone)


def test_a_bf16_run_that_changes_its_ranks_does_so_too(flags, tmp_path):
    train(tmp_path / "alone", *flags, "--precision", "bf16", "--steps", 4)
    mpi(3, tmp_path / "run", *flags, "--precision", "bf16", "--steps", 2)
    mpi(2, tmp_path / "run", "--steps", 4)
    assert_same_end(tmp_path / "run", tmp_path / "alone")


def test_weights_of_several_pieces_are_shared_out_and_each_rank_moves_only_its_own(text, tmp_path):
    flags = ["--arch", "llama", "--layers", 1, "--heads", 2, "--channels", 64, "--vocab", 30_000, "--untied"]
    flags += ["--batch", 1, "--seq", 8, "--accumulate", 3, "--train", text, "--save-every", 0]
    train(tmp_path / "alone", *flags, "--steps", 2)
    train(tmp_path / "run", *flags, "--steps", 1)
    mpi(3, tmp_path / "run", "--steps", 2, TRAFFIC=tmp_path / "traffic")
    assert_same_end(tmp_path / "run", tmp_path / "alone")
    third = step_file(tmp_path / "run", 2).stat().st_size / 3
    for rank in range(3):
        read, written = map(int, (tmp_path / f"traffic{rank}").read_text().split())
        assert 0.8 < written / third < 1.2
        assert 0.8 < read / (2 * third) < 1.2  # once to verify, once to load


def test_a_rank_holds_only_its_share_of_the_moments(text, tmp_path):
    flags = ["--layers", 1, "--heads", 2, "--channels", 128, "--vocab", 100_000, "--batch", 1, "--seq", 2]
    flags += ["--accumulate", 4, "--train", text, "--steps", 1]
    weights_kb = 100_000 * 128 * 4 / 1024
    # One write, since the ranks' output is merged.
    script = "import os, sys; usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2]"
    script += "; os.write(1, b'peak %d\\n' % usage.ru_maxrss)"

    def peak_kb(ranks):
        shown = mpi(ranks, tmp_path / str(ranks), *flags, before=[sys.executable, "-c", script]).stdout
        return max(int(line.split()[1]) for line in shown.splitlines() if line.startswith("peak"))

    # Two moments and the gradients' sum go from a half to a quarter: 0.75 of the weights' size.
    assert peak_kb(2) - peak_kb(4) > 0.6 * weights_kb


@pytest.mark.parametrize(("fault", "code"), [("kill", 137), ("fail", 3)])
@pytest.mark.parametrize(("rank", "call"), [(0, 1), (0, 9), (2, 1), (2, 4)])
def test_a_rank_that_dies_or_fails_in_a_save_ends_the_job_and_leaves_no_marker(
    flags, alone, tmp_path, fault, code, rank, call
):
    train(tmp_path, *flags, "--steps", 2)
    done = mpi(3, tmp_path, "--steps", 8, FAULT=f"{rank} {fault} {call}", code=code)
    assert steps(tmp_path) == [2] and not step_file(tmp_path, 4).exists()
    if fault == "fail":
        assert "DiskFull" in done.stderr and ("on rank 2" in done.stderr) == (rank == 2)
        assert not list(tmp_path.glob("*.tmp"))
    train(tmp_path)
    assert_same_end(tmp_path, alone)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_hangs_in_a_save_ends_the_job_and_leaves_no_marker(flags, tmp_path, rank):
    train(tmp_path, *flags, "--steps", 2)
    done = mpi(3, tmp_path, "--steps", 8, FAULT=f"{rank} hang 2", CKPT_TIMEOUT=3, code=3)
    assert steps(tmp_path) == [2] and "has waited 3 s" in done.stderr


def test_ranks_train_on_while_their_save_waits_for_the_disk(flags, alone, tmp_path):
    run, gate = tmp_path / "run", tmp_path / "gate"
    train(run, *flags, "--steps", 2)
    command = job(3, run, "--steps", 8, FAULT="2 slow 1", FAULT_GATE=gate)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stdout if re.search(r"step +6\b", line))
            assert steps(run) == [2]
        finally:
            gate.touch()
            process.communicate(timeout=120)
    assert process.returncode == 0
    assert_same_end(run, alone)


def test_all_ranks_go_back_when_one_alone_meets_damage(flags, alone, tmp_path):
    train(tmp_path, *flags, "--steps", 4)
    mpi(3, tmp_path, "--steps", 8, FAULT="1 flip 4")
    [skipped] = events(tmp_path, "skipped")
    assert (skipped["step"], skipped["code"]) == (4, "DigestMismatch") and "on rank 1" in skipped["message"]
    assert_same_end(tmp_path, alone)


@pytest.mark.parametrize("whom", ["mpirun", "one rank"])
def test_a_signal_makes_all_ranks_save_the_same_step(flags, tmp_path, whom):
    run = tmp_path / "run"
    process = subprocess.Popen(job(3, run, *flags, "--steps", 10**6), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    try:
        wait_for(marker(run, 2), process)
        ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        number = signal.SIGUSR1 if whom == "mpirun" else signal.SIGTERM
        os.kill(process.pid if whom == "mpirun" else int(ranks[-1]), number)
        process.communicate(timeout=120)
    finally:
        process.terminate()
    assert process.returncode == 128 + number
    [stopped] = events(run, "stopped")
    assert steps(run)[-1] == stopped["step"] and validate(run)
    train(tmp_path / "alone", *flags, "--steps", stopped["step"])
    assert_same_end(run, tmp_path / "alone")


@pytest.mark.parametrize(("wrong", "word"), [(["--accumulate", 1], "--accumulate"), (["--norm", "batch"], "batch")])
def test_what_ranks_cannot_share_is_refused_once(flags, tmp_path, wrong, word):
    done = mpi(2, tmp_path / "run", *flags, *wrong, code=2)
    assert done.stderr.count("BadUsage") == 1 and word in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("difference", ["--lr", "--init"])
def test_ranks_with_different_flags_or_weights_are_refused(flags, alone, tmp_path, difference):
    flags = [*flags, "--init", step_file(alone, 2)]
    value = step_file(alone, 4) if difference == "--init" else 0.1
    other = [":", "-n", "1", *command("train", "--out", tmp_path / "run", *flags, difference, value)]
    assert "not those of rank 0" in mpi(1, tmp_path / "run", *flags, *other, code=2).stderr


def test_the_command_links_to_no_mpi():
    assert "mpi" not in subprocess.run(["ldd", CKPT], capture_output=True, text=True, check=True).stdout
