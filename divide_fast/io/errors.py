"""The readers' exceptions, and the formatting that their messages share."""

import shlex
from collections.abc import Sequence


class InputError(ValueError):
    """A file is malformed or ambiguous."""


class TooLargeError(InputError, MemoryError):
    """A file would not fit in memory."""


def format_option(keyword: str, value: object) -> str:
    """Format an option as a Python keyword argument and as a command-line flag."""
    return f"{keyword}={str(value)!r} (--{keyword.replace('_', '-')} {shlex.quote(str(value))})"


def format_list(items: Sequence[object], max_count: int = 5) -> str:
    text = ", ".join(repr(str(item)[:60]) for item in items[:max_count])
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count:,} more"
