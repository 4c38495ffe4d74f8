"""Keeps tokens and passwords out of checkpoints, which are copied around and published."""

import re
import warnings
from typing import Any

from torch import Tensor

from mylib.checkpoint import values
from mylib.redaction import MASK, is_secret_name, redact_text

_WORD = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])")
_FLAG = re.compile(r"(?<!\S)(--[\w-]+)([= ])([^\s-]\S*)")
# A tokenizer's tokens have such names too, but they are short, or marked as "<pad>" is.
_ACCESS_TOKEN = re.compile(r"[\w.~+/=:|-]{8,}")


def encode_without_secrets(value: Any, label: str) -> list[Tensor]:
    """As `values.encode`. The user is told, as a load won't give back what was masked."""
    texts: list[str] = []
    masked: list[str] = []

    def collect(text: str, _name: str, _path: str) -> str:
        texts.append(text)
        return text

    def mask(text: str, name: str, path: str) -> str:
        clean = MASK if _is_secret(name, text) else _FLAG.sub(_mask_flag, text)
        clean = redact_text(clean) if needs_search else clean
        if clean != text:
            masked.append(path)
        return clean

    # `redact_text` reads the whole environment, which is too slow to do for each of many strings.
    values.encode(value, label, collect)
    joined = "\n".join(texts)
    needs_search = redact_text(joined) != joined
    encoded = values.encode(value, label, mask)
    if masked:
        more = f" and {len(masked) - 1} more" if len(masked) > 1 else ""
        warnings.warn(
            f"A token or password in {redact_text(masked[0])}{more} is saved as {MASK!r}.",
            stacklevel=2,
        )
    return encoded


def _is_secret(name: str, text: str) -> bool:
    """The name must end in the secret's word: `token_type` and `password_file` hold none."""
    *_, last = ["", *_WORD.findall(name)]
    if last.lower() == "token":
        return _ACCESS_TOKEN.fullmatch(text) is not None
    ending = name if last.lower() in ("key", "string") else last
    return bool(text) and is_secret_name(ending)


def _mask_flag(flag: re.Match[str]) -> str:
    return flag[1] + flag[2] + MASK if _is_secret(flag[1], flag[3]) else flag[0]
