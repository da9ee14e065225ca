import os
import re
import shutil
import subprocess

import pytest
from support.cli import CKPT, ROOT, need, need_module, needs_plain_build
from support.mpi import LAUNCHER, TRANSPORTS
from support.runs import log, step_file, steps


def run(*arguments, **options):
    done = subprocess.run([str(argument) for argument in arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_plain_build
def test_the_build_script_makes_all_that_an_installation_takes(tmp_path):
    """In a fresh checkout, where Ninja only lists its commands, and no package is installed."""
    checkout, programs = tmp_path / "checkout", tmp_path / "bin"
    for folder in ("cmake", "format", "verify", "trainer", "tools"):
        shutil.copytree(ROOT / folder, checkout / folder)
    shutil.copy(ROOT / "CMakeLists.txt", checkout)
    programs.mkdir()
    dry_run = f'[ "$1" = --build ] && set -- "$@" -- -t commands\nexec "{shutil.which("cmake")}" "$@"'
    for name, script in (("cmake", dry_run), ("dpkg-query", "echo installed")):
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    planned = run(checkout / "tools/build.sh", env=os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"})

    made = {word for line in planned.splitlines() for word in line.split()}
    rules = "".join(path.read_text() for path in (checkout / "build").rglob("cmake_install.cmake"))
    copied = " ".join(re.findall(r"file\(INSTALL .*? FILES(.*?)\)", rules, re.DOTALL))
    taken = set(re.findall(f'"{re.escape(str(checkout))}/build/(.*?)"', copied))
    assert {"ckpt", "tools/api/libckpt.so"} <= taken
    assert {name for name in taken - made if not (checkout / "build" / name).exists()} == set()


@needs_plain_build
def test_a_missing_library_is_named_with_the_way_to_install_it(tmp_path):
    hidden = ["-DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON", "-DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON"]
    done = subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", *hidden], capture_output=True, text=True)
    assert done.returncode != 0
    assert "apt-get install libfmt-dev libcli11-dev\n" in done.stderr
    assert "conda-forge fmt cli11\n" in done.stderr


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", CKPT.parent, "--prefix", folder)
    return folder


def build_example(name, prefix, build):
    run("cmake", "-S", ROOT / "examples" / name, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    return build / name


@needs_plain_build
def test_the_library_exports_what_its_headers_declare(prefix):
    headers = sorted(name for _, _, names in os.walk(prefix / "include") for name in names)
    assert headers == ["ckpt.h", "dtype.h", "error.h", "value.h"]
    [library] = prefix.rglob("libckpt.so")
    exported = run("nm", "--dynamic", "--defined-only", "--demangle", "--format=just-symbols", library)
    declared = set(re.findall(r"\w+", "".join(path.read_text() for path in prefix.rglob("*.h"))))
    for symbol in exported.splitlines():
        name = re.fullmatch(r"(?:\w+(?: name)? for )?ckpt::([\w:~]+).*", symbol)
        assert name and set(re.findall(r"\w+", name[1])) <= declared, symbol


@needs_plain_build
def test_the_example_builds_against_the_installed_package_and_resumes(tmp_path, prefix):
    program = build_example("own_buffers", prefix, tmp_path / "build")
    run(program, tmp_path / "calm", 50)
    run(program, tmp_path / "stopped", 25)
    assert "starting from step 20" in run(program, tmp_path / "stopped", 50)
    assert steps(tmp_path / "stopped") == [40, 50]
    assert step_file(tmp_path / "stopped", 50).read_bytes() == step_file(tmp_path / "calm", 50).read_bytes()
    assert run(prefix / "bin/ckpt", "validate", tmp_path / "stopped").count("verified") == 2


@needs_plain_build
def test_the_mpi_engine_resumes_on_another_number_of_ranks(tmp_path, prefix):
    need(shutil.which("mpirun"), "Open MPI is not installed")
    program = build_example("mpi_engine", prefix, tmp_path / "build")

    def job(ranks, name, total):
        return run(*LAUNCHER, *TRANSPORTS["memory"], "-n", ranks, program, tmp_path / name, total, timeout=300)

    job(1, "calm", 50)
    job(2, "moved", 25)
    assert "starting from step 25 on 3 ranks" in job(3, "moved", 50)
    assert steps(tmp_path / "moved") == [40, 50]
    assert step_file(tmp_path / "moved", 50).read_bytes() == step_file(tmp_path / "calm", 50).read_bytes()
    assert log(tmp_path / "moved") == log(tmp_path / "calm")


@needs_plain_build
@pytest.mark.frameworks
def test_the_manuals_examples_run_as_written_and_pytorch_goes_on_from_their_file(tmp_path, prefix):
    torch = need_module("torch")
    first, *others = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S)
    include, first = first.split("\n", 1)
    (tmp_path / "main.cpp").write_text(f"""{include}
#include <csignal>
#include <cstring>
#include <iostream>
void copy_to_host(void* to, const void* from, std::size_t bytes) {{ std::memcpy(to, from, bytes); }}
void copy_to_device(void* to, const void* from, std::size_t bytes) {{ std::memcpy(to, from, bytes); }}
int main() {{
  const std::uint64_t rows = 2, cols = 3;
  std::uint64_t step = 7;
  float w[6]{{1, 2, 3, 4, 5, 6}}, m[6]{{-1}}, v[6]{{2}}, loss = 1;
  std::uint16_t w16[6]{{0x3f80}}, m16[6]{{0x4000}}, v16[6]{{0x4040}};
{first}{"".join("{" + block + "}" for block in others)}
}}""")
    [library] = prefix.rglob("libckpt.so")
    run("c++", "-std=c++20", f"-I{prefix}/include", "main.cpp", library, f"-Wl,-rpath,{library.parent}", cwd=tmp_path)
    assert "weight" in run(tmp_path / "a.out", cwd=tmp_path)

    model = torch.nn.Linear(3, 2, bias=False, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    need_module("ckpt").load(tmp_path / "mixed.ckpt", model, optimizer)
    state = optimizer.state[model.weight]
    assert [float(one[0, 0]) for one in (model.weight.data, state["exp_avg"], state["exp_avg_sq"])] == [1, 2, 3]
    assert (state["step"], state["master"].tolist()) == (7, [[1, 2, 3], [4, 5, 6]])
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]) == (3e-4, (0.9, 0.95))
    model(torch.ones(3, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
