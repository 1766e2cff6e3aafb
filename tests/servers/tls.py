"""A private CA, and a certificate that it has signed."""

from __future__ import annotations

import subprocess
import tempfile
from functools import cache
from pathlib import Path

from servers.process import HOST
from servers.programs import install


def certificate(name: str) -> Path:
    """`ca.crt`, or `server.crt` and `server.key`, which are for 127.0.0.1 and serve clients too."""
    return Path(_certificates().name, name)


@cache
def _certificates() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="taskhub-tls-")
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for command in (
        f"{new} -subj /CN=ca -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign",
        f"{new} -subj /CN=server -keyout server.key -out server.crt -CA ca.crt -CAkey ca.key"
        f" -addext subjectAltName=IP:{HOST} -addext basicConstraints=CA:false",
    ):
        openssl = install("openssl", apt=["openssl"])
        subprocess.run(
            [openssl, *command.split()], cwd=folder.name, check=True, capture_output=True
        )
    return folder
