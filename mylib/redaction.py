"""Takes tokens and passwords out of text that is about to be shown, logged or stored.

A secret is known by its form, by the name beside it, or by its value, where this process was given
that in a variable, on its command line or in a config.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from urllib.parse import unquote

MASK = "***"

_PASSWORD = r"[a-z]*(password|passwd|passphrase)|pwd|(?<=_)pass$"
_SECRET_WORD = re.compile(
    rf"(^|_)({_PASSWORD}|(api|access|auth)?token|secrets?|credentials?|authorization|auth|sas|sig"
    r"|signature|(?<=_)pat$|connection_string"
    r"|(api|access|private|account|license|storage|subscription|encryption|wandb)_?key)(_|$)"
)
# These name a secret's kind or place, or a tokenizer's own tokens.
_HARMLESS_NAME = re.compile(
    r"_(type|mode|method|file|path|dir|url|uri|sock|ids?|index|name|count|length)$"
    r"|(^|_)(bos|eos|pad|unk|sep|cls|mask|start|end|stop|next|per|image|video|audio)_token"
    r"|(^|_)(forward|backward|first|second|single|multi|two)_pass"
)
# The second form is for a password that holds a slash.
_URL_USER = re.compile(
    r"(?<=://)(?!git@|\*+@)([^/\s]{1,2000}|[^/\s:@]{1,200}:(?!\d+/)[^\s@]{0,2000})(?=@)"
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:(?!\d+/)(\S{1,2000})@")
_QUERY_ITEM = re.compile(r"(?<=[?&;])([\w.-]{1,64})=([^&;\s\"']+)")
# As in `--token abc`, `token=abc` and `"token": "abc"`, but not in prose or in `auth==2.0`.
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])(?=(?P<name>[\w-]{3,64})(?P<link>["']?\ ?[:=]\ ?["']|=(?!=)|\ (?!-))"""
    r"""(?P<value>(?<=")[^"\n]{1,4000}|(?<=')[^'\n]{1,4000}|[^\s"',;&()]{1,4000}))"""
)
_KNOWN_TOKEN = re.compile(
    r"\b(dapi[0-9a-f]{32}|dose[0-9a-f]{32}|hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}"
    r"|glpat-[\w-]{20,}|pypi-AgE[\w-]{30,}|xox[abps]-[\w-]{20,}|(AKIA|ASIA)[A-Z0-9]{16}"
    r"|sk-[\w-]{20,}|eyJ[\w-]{8,2000}\.eyJ[\w-]+\.[\w-]*|Bearer [\w.~+/=-]{16,}"
    r"|(?<=uthorization: )Basic [\w+/=]{8,})"
)
# Masking a shorter value, or a switch's, wherever it appears would garble ordinary text.
_SHORTEST_SECRET = 6
_SWITCHES = frozenset({"enabled", "disabled", "default", "required", "optional"})
# A longer list or dict is data, in which "token" is an ordinary word.
_MOST_SETTINGS = 500

_remembered: set[str] = set()


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """True of `hub_token` and `apiKey`, and not of `tokenizer`, `max_tokens` or `eos_token`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]", "_", name).lower()
    is_key_id = words.endswith("access_key_id")
    return is_key_id or bool(_SECRET_WORD.search(words) and not _HARMLESS_NAME.search(words))


def remember(value: object, name: str = "", depth: int = 8) -> None:
    """From now on, mask the secrets of this config or command line wherever they turn up."""
    if isinstance(value, str):
        _remembered.update(_secrets_of([(name, value)]))
    elif not depth or (isinstance(value, dict | list | tuple) and len(value) > _MOST_SETTINGS):
        return
    elif isinstance(value, dict):
        for key, item in value.items():
            remember(item, name if is_secret_name(name) else str(key), depth - 1)
    elif isinstance(value, list | tuple):
        _remembered.update(_secrets_of(_flags([word for word in value if isinstance(word, str)])))
        for item in value:
            remember(item, name, depth - 1)


def redact_text(text: str) -> str:
    given = _secrets_of([*os.environ.items(), *_flags(sys.argv)])
    # Longest first, as one secret may hold another.
    for secret in sorted({*given, *_remembered}, key=len, reverse=True):
        text = text.replace(secret, MASK)
    text = _URL_USER.sub(MASK, text) if "@" in text else text
    text = _QUERY_ITEM.sub(_mask_query_item, text)
    return _KNOWN_TOKEN.sub(MASK, _mask_named_values(text))


def _mask_query_item(item: re.Match[str]) -> str:
    return f"{item[1]}={MASK}" if item[1] == "key" or is_secret_name(item[1]) else item[0]


def _mask_named_values(text: str) -> str:
    parts, done = [], 0
    for match in _NAMED_VALUE.finditer(text):
        name, link, value = match.group("name", "link", "value")
        is_prose = link == " " and not name.startswith("--")
        # In a traceback's `login(token=token)`, the value is only a variable's name.
        is_code = link == "=" and (value == name or value in ("None", "True", "False"))
        if match.start() >= done and not (is_prose or is_code) and is_secret_name(name):
            parts += [text[done : match.start("value")], MASK]
            done = match.end("value")
    return "".join([*parts, text[done:]])


def _flags(words: Iterable[str]) -> Iterator[tuple[str, str]]:
    for word, following in pairwise([*words, ""]):
        name, equals, value = word.partition("=")
        yield "", word
        if equals:
            yield name, value
        elif word.startswith("--") and not following.startswith("-"):
            yield word, following


def _secrets_of(named: Iterable[tuple[str, str]]) -> Iterator[str]:
    for name, value in named:
        # A path, as in PWD and GOOGLE_APPLICATION_CREDENTIALS. Keys in base64 may start so too.
        is_secret = is_secret_name(name) and not (value[:1] == "/" and os.path.exists(value))  # noqa: PTH110
        found = [value] if is_secret else []
        if "://" in value:
            found += _URL_PASSWORD.findall(value)
            found += [item for key, item in _QUERY_ITEM.findall(value) if is_secret_name(key)]
        for secret in {*found, *map(unquote, found)}:
            if len(secret) >= _SHORTEST_SECRET and secret.lower() not in _SWITCHES:
                yield secret
