"""Running the scripts in `lua/`, and assembling them, since Redis has no `require`.

A line `--include name` stands for that file's text, and `$PAGE_BYTES` and `$LARGE` for those
numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from hashlib import sha1
from pathlib import Path
from string import Template
from typing import Any

from redis.exceptions import NoScriptError

from taskhub.backend import PAGE_BYTES
from taskhub_redis.connections import Link
from taskhub_redis.layout import LARGE


def evaluate(name: str, keys: Sequence[bytes], args: Sequence[Any], link: Link) -> Any:
    """Run a script, sending its source only if the server lacks it."""
    source, digest = load(name)
    try:
        return link.call("EVALSHA", digest, len(keys), *keys, *args)
    except NoScriptError:
        return link.call("EVAL", source, len(keys), *keys, *args)


@cache
def load(name: str) -> tuple[bytes, str]:
    """A script's whole source, and the digest by which a server knows it."""
    source = Template(_source(name)).substitute(PAGE_BYTES=PAGE_BYTES, LARGE=LARGE).encode()
    return source, sha1(source, usedforsecurity=False).hexdigest()


def _source(name: str, included: bool = False) -> str:
    lines = (Path(__file__).with_name("lua") / f"{name}.lua").read_text().splitlines()
    return "\n".join(
        _source(line.split()[1], True) if line.lstrip().startswith("--include ") else line
        for line in lines
        if not (included and line.startswith("#!"))  # only the outermost script has flags
    )
