"""The rows for a bucket: GPT-2 124M with both moments, 1.49 GB, on a MinIO server on this machine."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from rows import Figures, Row, Settings, alternate, run

SIDE = Path(__file__).with_name("s3_side.py")
SERVER = Path(__file__).parents[1] / "s3_server.py"
DELAY_SECONDS = 0.03


def relay(source: socket.socket, sink: socket.socket, answered: threading.Event, *, is_client: bool) -> None:
    """Whatever a client sends after an answer waits. The bytes stay in the kernel, so they cost little."""
    reading, writing = os.pipe()
    with contextlib.suppress(OSError):
        while count := os.splice(source.fileno(), writing, 2**20):
            if not is_client:
                answered.set()
            elif answered.is_set():
                answered.clear()
                time.sleep(DELAY_SECONDS)
            while count:
                count -= os.splice(reading, sink.fileno(), count)
        sink.shutdown(socket.SHUT_WR)
    os.close(reading)
    os.close(writing)


def serve_with_delay(listener: socket.socket, port: int) -> None:
    with contextlib.suppress(OSError):
        while True:
            client, server, answered = (
                listener.accept()[0],
                socket.create_connection(("127.0.0.1", port)),
                threading.Event(),
            )
            answered.set()
            for source, sink in ((client, server), (server, client)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                job = partial(relay, source, sink, answered, is_client=source is client)
                threading.Thread(target=job, daemon=True).start()


def side(settings: Settings, library: str, variables: dict[str, str]) -> Figures:
    clean = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    files = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull, "no_proxy": "*"}
    with mock.patch.dict(os.environ, clean | files | variables, clear=True):
        return dict(run(settings, [sys.executable, SIDE, library, settings.scratch]).json())


def rows_at(settings: Settings, variables: dict[str, str], where: str) -> Iterator[Row]:
    ours, theirs = alternate(settings, *(partial(side, settings, name, variables) for name in ("ckpt", "safetensors")))
    for key, peer, work in (
        ("save", "save", "save of 1.49 GB to"),
        ("load", "load", "verified load in one pass from"),
        ("two_pass_load", "load", "default load, in two, from"),
    ):
        yield Row(
            f"{work} {where}",
            f"{ours[f'{key}_s']:.2f} s, {ours[f'{key}_mb']:.0f} MB",
            f"safetensors with boto3: {theirs[f'{peer}_s']:.2f} s, {theirs[f'{peer}_mb']:.0f} MB",
            f"{ours[f'{key}_s'] / theirs[f'{peer}_s']:.2f}x the time",
        )


def s3_rows(settings: Settings) -> Iterator[Row]:
    if not (shutil.which("minio") and all(map(importlib.util.find_spec, ("ckpt", "boto3")))):
        print("compare.py: without minio, boto3 and the ckpt package, the rows for S3 are left out", file=sys.stderr)
        return
    command = [sys.executable, str(SERVER), str(settings.scratch / "minio")]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server,
        socket.create_server(("127.0.0.1", 0), backlog=128) as listener,
    ):
        try:
            assert server.stdout is not None
            variables = dict(word.split("=", 1) for word in server.stdout.readline().split())
            port = int(variables["AWS_ENDPOINT_URL"].rpartition(":")[2])
            threading.Thread(target=serve_with_delay, args=(listener, port), daemon=True).start()
            yield from rows_at(settings, variables, "a bucket")
            delayed = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.getsockname()[1]}"}
            yield from rows_at(settings, variables | delayed, "a bucket 30 ms away")
        finally:
            server.kill()
