"""Hiding the passwords of the URLs in any text, in time proportional to its length."""

from __future__ import annotations

import re

from taskhub.backend import redact

_USER = r"://[^\s:/@?#\[]*:"
_WEB_PORT = rf"(?:(?<=http)|(?<=https)){_USER}\d{{1,5}}"
_QUERY_OR_NEXT_VALUE = r"""(?:[?#][\w.%\[\]-]+=|['"],)"""

_URL = re.compile(
    rf"""(?<![\w+.-])[\w+.-]*+
    (?: {_WEB_PORT}(?=['"],|[^\w\s@]{{0,3}}\s)  # a web address that ends with its port
      | ://(?:[^\s:/@]*:[^\n/@]*@)?\S+          # only a password may have spaces
    )""",
    re.VERBOSE,
)
"""Matches a URL, and whatever follows it without a space, which may include more URLs."""

_LOGIN = re.compile(
    rf"(?!{_WEB_PORT}{_QUERY_OR_NEXT_VALUE})({_USER})[^\s/@]*@"
    rf"(?:(?:(?!{_QUERY_OR_NEXT_VALUE})[^\s/])*@)?"  # the rest of a password that has an @ in it
)
_HALF_A_LOGIN = re.compile(rf"({_USER})(?!\d{{1,5}}\b)[^\s/@]+$")


def redacted(text: str, *, cut_off: bool = False) -> str:
    """The text with each URL's passwords hidden. If it was `cut_off`, it may end within one."""
    text = _URL.sub(_hide, text) if "://" in text else text
    return _HALF_A_LOGIN.sub(r"\1***", text) if cut_off else text


def _hide(match: re.Match[str]) -> str:
    """`redact` reads the match as one URL, so the logins of any others in it are hidden apart."""
    urls = match[0]
    shown = redact(_without_logins(urls))
    if shown == _without_logins(redact(urls)):
        return shown
    # The two overlap, and each has hidden what the other would know a password by.
    return f"{urls.partition('://')[0]}://***"


def _without_logins(urls: str) -> str:
    return _LOGIN.sub(r"\1***@", urls)
