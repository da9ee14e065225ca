"""The wheel on other systems than the one that built it. `.ci/run package` installs it and runs these.

CKPT_INSTALLED is the environment that has it, and CKPT_OLD_SYSTEM a folder with the libraries of glibc 2.28.
"""

import http.server
import os
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.runs import TINY

INSTALLED = Path(os.environ["CKPT_INSTALLED"])
[PACKAGES] = INSTALLED.glob("lib/*/site-packages")


def run(*words, **options):
    return subprocess.run([str(word) for word in words], capture_output=True, text=True, **options)


def program():
    """The command itself, which auditwheel has put behind a script."""
    [found] = PACKAGES.glob("verified_ckpt.scripts/ckpt")
    return found


def test_it_ships_its_types():
    assert (PACKAGES / "ckpt/py.typed").is_file() and (PACKAGES / "ckpt/_native.pyi").is_file()


def test_the_module_works_in_one_process_with_pytorch(tmp_path):
    script = """
import torch, ckpt
assert ckpt._native.__file__.endswith(".abi3.so")
a = torch.ones(999, 999)
ckpt.save("a.ckpt", a @ a)
assert (ckpt.load("a.ckpt") @ a).min() == 999**2
"""
    done = run(sys.executable, "-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(PACKAGES)})
    assert done.returncode == 0, done.stderr


def test_the_command_trains_on_glibc_2_28(tmp_path, text):
    old = Path(os.environ["CKPT_OLD_SYSTEM"], "lib64")
    # The C++ runtime and zlib, which any system has, are conda-forge's here: Debian's need its newer glibc.
    loader = [old / "ld-2.28.so", "--library-path", f"{old}:{old.parents[2] / 'lib'}"]
    assert f"{old}/libc.so.6" in run(*loader, "--list", program()).stdout
    for arguments in (["train", "--out", tmp_path, *TINY, "--train", text, "--steps", 3], ["validate", tmp_path]):
        done = run(*loader, program(), *arguments)
        assert done.returncode == 0, done.stderr


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    do_HEAD = do_GET


@pytest.mark.parametrize("place", ["ssl/certs/ca-certificates.crt", "pki/tls/certs/ca-bundle.crt", "elsewhere.crt"])
def test_it_trusts_the_certificates_of_debian_and_of_rhel(tmp_path, place):
    """In a mount namespace of its own, whose /etc has nothing but the server's certificate."""
    if run("unshare", "--map-root-user", "--mount", "true").returncode != 0:
        pytest.skip("this system allows no mount namespace")
    certificate, key = tmp_path / "etc" / place, tmp_path / "key.pem"
    certificate.parent.mkdir(parents=True)
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    run(*request, "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"PATH": os.environ["PATH"], "AWS_ENDPOINT_URL": f"https://127.0.0.1:{server.server_port}"}
        variables |= {"AWS_ACCESS_KEY_ID": "made", "AWS_SECRET_ACCESS_KEY": "up", "AWS_EC2_METADATA_DISABLED": "true"}
        script = 'mount --bind "$0" /etc && exec "$1" inspect s3://bucket/a.ckpt'
        done = run(
            "unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "etc", program(), env=variables
        )
        server.shutdown()
    assert ("AWS_CA_BUNDLE" if place == "elsewhere.crt" else "PermissionDenied") in done.stderr
