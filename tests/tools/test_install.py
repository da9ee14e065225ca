import os
import subprocess

from support.cli import CKPT, ROOT, needs_plain_build
from support.runs import step_file, steps


def run(*arguments):
    done = subprocess.run([str(argument) for argument in arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_plain_build
def test_the_example_builds_against_the_installed_package_and_resumes(tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    run("cmake", "--install", CKPT.parent, "--prefix", prefix)
    headers = sorted(name for _, _, names in os.walk(prefix / "include") for name in names)
    assert headers == ["ckpt.h", "dtype.h", "error.h", "value.h"]
    run("cmake", "-S", ROOT / "examples/own_buffers", "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)

    run(build / "own_buffers", tmp_path / "calm", 50)
    run(build / "own_buffers", tmp_path / "stopped", 25)
    assert "starting from step 20" in run(build / "own_buffers", tmp_path / "stopped", 50)
    assert steps(tmp_path / "stopped") == [40, 50]
    assert step_file(tmp_path / "stopped", 50).read_bytes() == step_file(tmp_path / "calm", 50).read_bytes()
    assert run(prefix / "bin/ckpt", "validate", tmp_path / "stopped").count("verified") == 2
