"""A bucket for each test on the server that .ci/run starts, and a proxy before it that sees and spoils requests."""

import contextlib
import dataclasses
import http.client
import http.server
import os
import random
import socket
import struct
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid

from support.cli import need, need_module


def server_variables():
    """As tools/s3_server.py prints them."""
    need(os.environ.get("CKPT_TEST_S3"), "there is no S3 server: CKPT_TEST_S3 is not set")
    variables = dict(word.split("=", 1) for word in os.environ["CKPT_TEST_S3"].split())
    assert variables["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
    deadline = time.monotonic() + 60
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        with contextlib.suppress(urllib.error.URLError):
            direct.open(variables["AWS_ENDPOINT_URL"] + "/minio/health/cluster").close()
            return variables | {
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                "no_proxy": "*",
            }
        assert time.monotonic() < deadline, "the S3 server does not answer"
        time.sleep(0.1)


class Bucket:
    """The environment must be that of server_variables(). boto3 is the witness of what we have stored."""

    def __init__(self):
        self.name, self.endpoint = f"test-{uuid.uuid4().hex}", os.environ["AWS_ENDPOINT_URL"]
        self.variables = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "no_proxy"))}
        self.client = need_module("boto3").Session().client("s3", endpoint_url=self.endpoint)
        self.client.create_bucket(Bucket=self.name)

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [one["Key"] for page in pages for one in page.get("Contents", [])]

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key.removeprefix(self / ""))["Body"].read()

    def write(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key.removeprefix(self / ""), Body=data)

    def uploads(self, key):
        return self.client.list_multipart_uploads(Bucket=self.name, Prefix=key).get("Uploads", [])

    def clear(self):
        keys = [{"Key": key} for key in self.keys()]
        for first in range(0, len(keys), 1000):
            self.client.delete_objects(Bucket=self.name, Delete={"Objects": keys[first : first + 1000]})


@dataclasses.dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    forward: object  # gives the server's (status, headers, body)
    reply_bytes: int = 0


RESET, CUT = object(), object()  # for `decide` to return: no reply, or half of the server's


def error(status, code, more=""):
    return status, {}, f"<Error><Code>{code}</Code><Message>made up</Message>{more}</Error>".encode()


class SlowStore:
    """For `decide`. It takes its time over one request of an upload, and fails another once it has the first."""

    def __init__(self, slow, failing=None, seconds=2):
        self.slow, self.failing, self.seconds = slow, failing, seconds
        self.has_it, self.events = threading.Event(), []

    def __call__(self, request):
        if request.method == "DELETE":
            self.events.append("aborted")
        elif self.slow in request.target:
            self.has_it.set()
            time.sleep(self.seconds)
            reply = request.forward()
            self.events.append("written")
            return reply
        elif self.failing and self.failing in request.target:
            self.has_it.wait(20)
            return error(500, "InternalError")
        return None


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with contextlib.suppress(OSError, http.client.HTTPException):  # a client was killed
            super().handle()

    def serve(self):
        size = int(self.headers.get("Content-Length", 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(size), lambda: self.forward(request))
        if len(request.body) < size:
            raise ConnectionResetError
        self.server.requests.append(request)
        decision = self.server.decide(request)
        if decision is not RESET:
            status, headers, body = request.forward() if decision in (None, CUT) else decision
            request.reply_bytes = len(body)
            self.send_response_only(status)
            for name, value in (
                {key.lower(): one for key, one in headers.items()} | {"content-length": len(body)}
            ).items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if decision is CUT else body)
        request.body = b""
        if decision in (RESET, CUT):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = serve

    def forward(self, request):
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as connection:
            headers = {name: value for name, value in request.headers.items() if name != "expect"}
            with contextlib.suppress(ConnectionError):  # it may refuse before it has read the body
                connection.request(request.method, request.target, request.body or None, headers)
            reply = connection.getresponse()
            return reply.status, dict(reply.getheaders()), reply.read()

    def log_message(self, *_):
        pass


class Proxy(http.server.ThreadingHTTPServer):
    """`decide(request)` returns None to let it pass, or else a reply of its own."""

    request_queue_size = 128

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.requests, self.decide = urllib.parse.urlsplit(endpoint).netloc, [], lambda request: None
        self.variables = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}"}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def fail_one_in_ten(self, seed=0):
        dice, self.faults = random.Random(seed), 0

        def after_its_effect(request, outcome):
            request.forward()
            return outcome

        def decide(request):
            if dice.random() >= 0.1:
                return None
            self.faults += 1
            completes = request.method == "POST" and "uploadId" in request.target
            ways = [
                lambda: error(503, "SlowDown"),
                lambda: error(200 if completes else 500, "InternalError"),
                lambda: RESET,
                lambda: CUT,
                lambda: after_its_effect(request, RESET),
                lambda: after_its_effect(request, error(502, "")),
            ]
            return dice.choice(ways)()

        self.decide = decide
