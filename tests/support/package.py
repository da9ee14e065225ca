"""The Python package as the build leaves it, and scripts that use it in processes of their own."""

import os
import subprocess
import sys

from support.cli import ROOT, need_module

ckpt = need_module("ckpt")

SCRIPTS = ROOT / "tests/tools/python/scripts"
ENVIRONMENT = {
    "PYTHONPATH": str(ROOT / "build/python"),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def python(*arguments, code=0, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | ENVIRONMENT, timeout=600, **options)
    assert code is None or done.returncode == code, done.stdout + done.stderr
    return done
