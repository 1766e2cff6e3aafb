"""Hiding the passwords of the URLs in any text, in time proportional to its length."""

from __future__ import annotations

import re

from taskhub.backend import redact

_USER = r"://[^\s:/@?#\[]*:"
_WEB_PORT = rf"(?:(?<=http)|(?<=https)){_USER}\d{{1,5}}"
_QUERY_OR_NEXT_VALUE = r"""(?:[?#][\w.%\[\]-]+=|['"],)"""

_SCHEME = r"(?<![\w+.-])[\w+.-]*+://"
_TYPED_URL = re.compile(rf"{_SCHEME}(?:[^\s:/@]*:[^\n/@]*@)?\S+")
"""A URL, in which only the password may have spaces, and all that follows it without a space."""

_PORT_AT_THE_END = r"""\d{1,5}(?:['"],|[^\w\s@]{0,3}\s)"""
_URL_IN_PROSE = re.compile(
    rf"""{_SCHEME}(?:[^\s:/@\[]*:(?!{_PORT_AT_THE_END})[^\n/@]*@)?(?:(?!['"],)\S)*"""
)
"""The same, but it ends at a port before a space, and at the end of a quoted value in a list."""

_LOGIN = re.compile(
    rf"(?!{_WEB_PORT}{_QUERY_OR_NEXT_VALUE})({_USER})[^\s/@]*@"
    rf"(?:(?:(?!{_QUERY_OR_NEXT_VALUE})[^\s/])*@)?"  # the rest of a password that has an @ in it
)
_HALF_A_LOGIN = re.compile(rf"({_USER})(?!\d{{1,5}}\b)[^\s/@]+$")


def redacted(text: str, *, prose: bool = False, cut_off: bool = False) -> str:
    """The text with each URL's passwords hidden.

    In `prose`, such as a job's log, an e-mail address after a URL's port is left to be read. A text
    that was `cut_off` may end within a password.
    """
    if "://" in text:
        text = (_URL_IN_PROSE if prose else _TYPED_URL).sub(_hide, text)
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
