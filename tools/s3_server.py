#!/usr/bin/env python3
"""Becomes a MinIO server on a free port of 127.0.0.1, with made-up keys, for tests and benchmarks.

It prints the variables for a client, on one line, and keeps its objects in FOLDER. `minio` must be on the PATH:
conda-forge has it as minio-server.
"""

import argparse
import contextlib
import os
import socket

KEY, SECRET, REGION = "made-up-key", "made-up-secret", "us-east-1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER")
    folder = parser.parse_args().folder
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # MinIO would also listen on this port of ::1, unless that is taken.
    with contextlib.suppress(OSError):
        taken = socket.socket(socket.AF_INET6)
        taken.bind(("::1", port))
        taken.set_inheritable(True)
    client = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
    client |= {"REGION": REGION, "EC2_METADATA_DISABLED": "true"}
    print(*(f"AWS_{name}={value}" for name, value in client.items()), flush=True)
    server = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "SITE_REGION": REGION}
    server |= {"UPDATE": "off", "CALLHOME_ENABLE": "off", "BROWSER": "off"}
    environment = {"PATH": os.environ["PATH"], "HOME": folder} | {f"MINIO_{name}": one for name, one in server.items()}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", os.path.join(folder, "objects")]
    os.execvpe("minio", command, environment)


if __name__ == "__main__":
    main()
