"""The one exception that tcompress raises on purpose, and the wording its messages share."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class TCompressError(Exception):
    """A refusal: the message names the cause and, where it can, what is valid instead."""


def listing(names: Iterable[object], most: int = 8) -> str:
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def suggestion(word: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid word nearest to a wrong one, or else some valid words."""
    choices = list(valid)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Valid: {listing(choices, 12)}."


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TCompressError(f'This needs {module}. Install it with: pip install "tcompress[{extra}]"') from error
