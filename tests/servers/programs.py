"""Finding a server's program, and installing it where that can be done unasked."""

from __future__ import annotations

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

CACHE = Path.home() / ".cache" / "taskhub-servers"


class Missing(Exception):
    """A server cannot be had on this machine. The message says what to install."""


def install(
    program: str,
    *,
    conda_forge: Sequence[str] = (),
    apt: Sequence[str] = (),
    folders: Sequence[str] = (),
) -> Path:
    """Find `program` in `folders` or on PATH, else install it from conda-forge or Debian."""
    search = [*folders, os.environ.get("PATH", os.defpath), str(CACHE / program / "bin")]

    def find() -> str | None:
        with _alone():  # or it could find one that is half installed
            return shutil.which(program, path=os.pathsep.join(search))

    reasons = []
    if conda_forge and not find():
        try:
            conda(program, *conda_forge)
        except Missing as reason:
            reasons.append(str(reason))
    if apt and not find():
        try:
            debian(*apt)
        except Missing as reason:
            reasons.append(str(reason))
    if found := find():
        return Path(found)
    raise Missing(f"{program} is not on PATH: {'; or '.join(reasons) or 'install it'}")


def conda(name: str, *packages: str, platform: str | None = None) -> Path:
    """The cached environment `name`, made of conda-forge's packages, perhaps another CPU's."""
    prefix = CACHE / name
    advice = f"install conda-forge's {' '.join(packages)}"
    with _alone():
        if (prefix / "bin").is_dir():
            return prefix
        if not shutil.which("micromamba"):
            raise Missing(f"{advice} (done for you if micromamba is on PATH)")
        command = ["micromamba", "create", "-y", "-p", str(prefix), "-c", "conda-forge", *packages]
        try:
            if platform:  # micromamba cannot detect the C library of another platform
                _run([*command, "--platform", platform], advice, CONDA_OVERRIDE_GLIBC="2.28")
            else:
                _run(command, advice)
        except BaseException:
            shutil.rmtree(prefix, ignore_errors=True)
            raise
    return prefix


def debian(*packages: str) -> None:
    """Install Debian packages, which only root can."""
    advice = f"run: apt-get install {' '.join(packages)}"
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        raise Missing(advice)
    with _alone():
        with suppress(Missing):  # one stale source must not hide the packages of the others
            _run(["apt-get", "update"], advice)
        command = ["apt-get", "install", "-y", "--no-install-recommends", *packages]
        _run(command, advice, DEBIAN_FRONTEND="noninteractive")


@contextmanager
def _alone() -> Iterator[None]:
    """Parallel test processes install one at a time."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _run(command: list[str], advice: str, **env: str) -> None:
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        why = " ".join((done.stderr or done.stdout).split())[-200:]
        raise Missing(f"{advice} ({command[0]} failed: {why})")
