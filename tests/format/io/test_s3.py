"""The client of S3 against a real server: keys, messages, retries and what requests cost."""

import concurrent.futures
import datetime
import email.utils
import json
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import time

import pytest
from support import cli
from support.cli import ckpt
from support.s3 import CUT, RESET, SlowStore, error

MIB = 2**20


def write_safetensors(path, sizes):
    ends = [sum(sizes[: place + 1]) for place in range(len(sizes))]
    entries = {
        f"t{n}": {"dtype": "U8", "shape": [s], "data_offsets": [e - s, e]}
        for n, (s, e) in enumerate(zip(sizes, ends, strict=True))
    }
    header = json.dumps(entries).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + random.Random(0).randbytes(ends[-1]))
    return path


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Of three parts."""
    folder = tmp_path_factory.mktemp("large")
    ckpt(
        "convert", write_safetensors(folder / "a.safetensors", [3 * MIB + 1, 24 * MIB, 77, 9 * MIB]), folder / "a.ckpt"
    )
    return folder / "a.ckpt"


@pytest.fixture(scope="module")
def small(run):
    return run / "step_00000040.ckpt"


def test_dots_in_a_key_lead_to_no_other_key(bucket, small):
    assert "InvalidResourceName" in ckpt("copy", small, bucket / "x/../a.ckpt", code=3).stderr
    assert "NotFound" in ckpt("inspect", bucket / "a.ckpt", code=3).stderr


@pytest.mark.parametrize("key", ["a b+c%20d&e=f?g#h", "naïve/重み 1/+", "a;b,c'(d)*~<e>\"", "%2F/%zz"])
def test_a_key_stays_that_key(bucket, small, large, key):
    for original, name in ((small, "small.ckpt"), (large, "large + %.ckpt")):
        ckpt("convert", original, bucket / f"{key}/{name}")
        assert bucket.read(f"{key}/{name}") == original.read_bytes()
    ckpt("copy", small.parent, bucket / f"{key}/run {key}")
    assert [one["path"] for one in cli.json_lines(ckpt("list", bucket / key, "--json").stdout)] == [
        bucket / f"{key}/run {key}"
    ]


def test_each_request_says_how_its_body_is_signed_and_a_spoiled_body_is_sent_again(bucket, proxy, large):
    def spoil_the_first_part(request):
        if "partNumber=2" in request.target and sum("partNumber=2" in one.target for one in proxy.requests) == 1:
            request.body = b"x" + request.body[1:]

    proxy.decide = spoil_the_first_part
    ckpt("convert", large, bucket / "a.ckpt")
    assert all("x-amz-content-sha256" in request.headers for request in proxy.requests)
    assert sum("partNumber" in request.target for request in proxy.requests) == 4
    assert bucket.read("a.ckpt") == large.read_bytes()


@pytest.mark.parametrize("name", ["a.ckpt", "a.safetensors"])
def test_inspecting_and_one_tensor_cost_little(bucket, proxy, large, name):
    bucket.write(name, large.with_name(name).read_bytes())
    assert len(cli.inspect(bucket / name)["storages"]) == 4
    assert len(proxy.requests) <= 4
    for tensor in ("t0", "t1"):
        proxy.requests.clear()
        data = cli.cat(bucket / name, tensor)
        assert data == cli.cat(large, tensor)
        assert sum(request.reply_bytes for request in proxy.requests) <= len(data) + 2 * MIB


def after_its_effect(request):
    request.forward()
    return RESET


def stall(request):
    time.sleep(4)
    return RESET


FAULTS = {
    "throttled": lambda request: error(503, "SlowDown"),
    "too many requests": lambda request: (429, {}, b"<html>"),
    "an error inside a 200": lambda request: error(200 if request.method == "POST" else 500, "InternalError"),
    "reset": lambda request: RESET,
    "cut short": lambda request: CUT,
    "the reply is lost": after_its_effect,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_request_is_tried_again(bucket, proxy, large, fault):
    seen = set()

    def fail_once(request):
        kind = request.method, request.target.partition("uploadId")[0], request.headers.get("range")
        if kind not in seen:
            seen.add(kind)
            return FAULTS[fault](request)

    proxy.decide = fail_once
    ckpt("convert", large, bucket / "a.ckpt")
    assert cli.validate(bucket / "a.ckpt")[0]["integrity"] == "verified"
    assert bucket.read("a.ckpt") == large.read_bytes() and not bucket.uploads("a.ckpt")


@pytest.mark.slow
def test_a_stall_is_tried_again(bucket, proxy, small):
    bucket.write("a.ckpt", small.read_bytes())
    proxy.decide = lambda request: stall(request) if len(proxy.requests) == 1 else None
    assert (
        "nothing has moved"
        in ckpt("inspect", bucket / "a.ckpt", code=3, env={"CKPT_S3_TIMEOUT": "1", "AWS_MAX_ATTEMPTS": "1"}).stderr
    )
    proxy.requests.clear()
    ckpt("inspect", bucket / "a.ckpt", env={"CKPT_S3_TIMEOUT": "1"})


def test_an_upload_that_fails_leaves_the_old_object_and_nothing_else(bucket, proxy, small, large):
    bucket.write("a.ckpt", small.read_bytes())
    store = proxy.decide = SlowStore("partNumber=1", failing="partNumber=3")
    shown = ckpt("convert", large, bucket / "a.ckpt", "--force", code=3, env={"AWS_MAX_ATTEMPTS": "2"}).stderr
    assert "InternalError" in shown and "tried 2 times" in shown
    assert store.events == ["written", "aborted"]
    assert bucket.read("a.ckpt") == small.read_bytes() and not bucket.uploads("a.ckpt")


def convert_until_ctrl_c(source, destination, store):
    with subprocess.Popen(cli.command("convert", source, destination, "--force")) as process:
        assert store.has_it.wait(30)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130


@pytest.mark.parametrize("during", ["?uploads", "partNumber=3"])
def test_an_upload_that_is_stopped_leaves_the_old_object_and_nothing_else(bucket, proxy, small, large, during):
    bucket.write("a.ckpt", small.read_bytes())
    store = proxy.decide = SlowStore(during)
    convert_until_ctrl_c(large, bucket / "a.ckpt", store)
    assert store.events == ["written", "aborted"]
    assert bucket.read("a.ckpt") == small.read_bytes() and not bucket.uploads("a.ckpt")


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_part_that_never_lands(bucket, proxy, large):
    store = proxy.decide = SlowStore("partNumber=3", seconds=60)
    convert_until_ctrl_c(large, bucket / "a.ckpt", store)
    assert store.events == ["aborted"] and not bucket.uploads("a.ckpt")


@pytest.mark.slow
def test_a_long_transfer_shows_progress(bucket, proxy, large):
    proxy.decide = lambda request: time.sleep(5.1) if "partNumber=3" in request.target else None
    assert "a.ckpt: uploaded 3" in ckpt("convert", large, bucket / "a.ckpt").stderr


@pytest.mark.slow
def test_a_listing_is_paged(bucket, proxy, run):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: bucket.write(f"run/A{number}", b""), range(1001)))
    for path in run.iterdir():
        bucket.write(f"run/{path.name}", path.read_bytes())
    assert ckpt("latest", bucket / "run").stdout.strip() == bucket / "run/step_00000040.ckpt"
    assert any("continuation-token" in request.target for request in proxy.requests)


def skewed(request):
    status, _, body = error(403, "RequestTimeTooSkewed")
    return status, {"Date": email.utils.formatdate(time.time() + 3600, usegmt=True)}, body


REFUSALS = {
    "access key": (
        {"AWS_ACCESS_KEY_ID": "unknown-key"},
        None,
        "PermissionDenied: the store does not know the access key",
    ),
    "secret": (
        {"AWS_SECRET_ACCESS_KEY": "wrong-secret"},
        None,
        "PermissionDenied: the secret key from the environment is wrong",
    ),
    "token": ({"AWS_SESSION_TOKEN": "wrong-token"}, None, "PermissionDenied: the session token"),
    "no keys": ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, None, "none were found"),
    "half": ({"AWS_SECRET_ACCESS_KEY": ""}, None, "must give both"),
    "a header in a key": ({"AWS_SESSION_TOKEN": "wrong-token\r\nX: y"}, None, "line break"),
    "profile": ({"AWS_PROFILE": "other"}, None, 'has the profile "other"'),
    "region": ({"AWS_REGION": "eu-west-1"}, None, "WrongRegion: the bucket is in the region us-east-1"),
    "moved": ({}, lambda _: (301, {"x-amz-bucket-region": "eu-west-3"}, b""), "Set AWS_REGION=eu-west-3"),
    "clock": ({}, skewed, "ClockSkew: this machine's clock is 60 minutes behind"),
    "an echo": ({}, lambda _: error(403, "Denied made-up-key made-up-secret \x7f"), r"Denied ... ... \x7f"),
    "no store": ({}, lambda _: (404, {}, b"<html>"), "IoError: the store answers 404"),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_each_refusal_names_its_cause_and_no_key(bucket, proxy, cause):
    variables, decide, message = REFUSALS[cause]
    proxy.decide = decide or proxy.decide
    shown = ckpt("inspect", bucket / "a.ckpt", code=3, env=variables).stderr
    assert message in shown
    assert not any(
        key in shown for key in ("made-up-key", "made-up-secret", "unknown-key", "wrong-secret", "wrong-token")
    )


def test_a_wrong_name_is_refused_and_makes_no_local_folder(bucket, small, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        assert "connect" in ckpt("inspect", bucket / "a", code=3, env=nowhere).stderr
    assert "NotFound" in ckpt("inspect", bucket / "a", code=3).stderr
    for url, message in {
        "s3://no-such-bucket/a": "no bucket named no-such-bucket",
        "s3://a@b/c": "cannot be a bucket",
        "gs://a/b": "only s3://",
        " s3://a/b": "only s3://",
    }.items():
        assert message in ckpt("convert", small, url, code=3, cwd=tmp_path).stderr
    ckpt("convert", small, (bucket / "a").replace("//", "/"), cwd=tmp_path)
    assert bucket.keys() == ["a"] and not os.listdir(tmp_path)


@pytest.fixture
def without_keys(bucket, monkeypatch, tmp_path):
    """The shared files are then tmp_path's config and credentials."""
    keys = [os.environ.pop(name) for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return keys


@pytest.mark.parametrize("style", ["plain", "windows", "typed"])
def test_the_shared_files_are_read_as_people_write_them(bucket, proxy, small, without_keys, tmp_path, style):
    key, secret = without_keys
    files = {
        "config": "[profile work]\nregion = us-east-1\nservices = local\n"
        f"[services local]\ns3 =\n  endpoint_url = {bucket.endpoint}\n",
        "credentials": "[default]\naws_access_key_id = x\n"
        f"[work]\naws_access_key_id = {key}\naws_secret_access_key = {secret}",
    }
    for name, text in files.items():
        if style == "typed":
            text = "; mine\n\n" + text.replace("aws_access_key_id = ", "  AWS_ACCESS_KEY_ID=").replace(
                "-1\n", "-1  # near\n"
            )
        (tmp_path / name).write_text(text, *(("utf-8-sig", None, "\r\n") if style == "windows" else ()))
    # The profile's endpoint must be the one that is used, and if none were, the proxy would get the request.
    variables = {"AWS_PROFILE": "work", "AWS_ENDPOINT_URL": "", "AWS_REGION": "", "no_proxy": "127.0.0.1"}
    ckpt("convert", small, bucket / "a", env=variables | {"https_proxy": proxy.variables["AWS_ENDPOINT_URL"]})
    assert bucket.keys() == ["a"]


def test_a_profile_that_cannot_give_keys_says_why(bucket, without_keys, tmp_path):
    for lines, message in {
        "role_arn = arn:aws:iam::1:role/a": "aws configure export-credentials",
        "credential_process = exit 7": "exit code 7",
        "credential_process = echo some-secret": "must print JSON",
        "some-secret": "line 2 of",
        "aws_access_key_id = some-secret": "must give both",
    }.items():
        (tmp_path / "config").write_text(f"[default]\n{lines}\n")
        shown = ckpt("inspect", bucket / "a", code=3).stderr
        assert message in shown and "some-secret" not in shown


@pytest.mark.slow
def test_keys_of_a_credential_process_are_fetched_again_before_they_expire(
    bucket, proxy, large, without_keys, tmp_path
):
    signing = dict(zip(("aws_access_key_id", "aws_secret_access_key"), without_keys, strict=True))
    sts = cli.need_module("boto3").Session(**signing).client("sts", "us-east-1", endpoint_url=bucket.endpoint)
    sessions = [sts.assume_role(RoleArn="arn:aws:iam::1:role/made-up", RoleSessionName=name) for name in ("one", "two")]
    ends = [
        datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=-7))) + datetime.timedelta(seconds=s)
        for s in (6, 9999)
    ]
    for number, (session, end) in enumerate(zip(sessions, ends, strict=True)):
        (tmp_path / str(number)).write_text(
            json.dumps(session["Credentials"] | {"Version": 1, "Expiration": end.isoformat()})
        )
    script = "import os; print(open('0').read()); os.path.exists('1') and os.rename('1', '0')"
    (tmp_path / "config").write_text(f'[default]\ncredential_process = "{sys.executable}" -c "{script}"\n')
    proxy.decide = lambda request: time.sleep(3.2) if len(proxy.requests) == 2 else None
    ckpt("convert", large, bucket / "a.ckpt", cwd=tmp_path)
    tokens = [request.headers["x-amz-security-token"] for request in proxy.requests]
    assert [tokens[0], tokens[-1]] == [session["Credentials"]["SessionToken"] for session in sessions]
