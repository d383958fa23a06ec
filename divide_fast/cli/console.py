"""Console output. In a distributed run, only rank 0 prints."""

import os
import sys
import time
from collections.abc import Mapping
from typing import Any, TextIO

PROGRAM = "divide-fast"
NONZERO_RANK_ERROR_DELAY_SECONDS = 5


def is_distributed() -> bool:
    """Return whether torchrun, or a compatible launcher, started this process with WORLD_SIZE > 1."""
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def get_rank() -> int:
    return int(os.environ["RANK"]) if is_distributed() else 0


def print_info(text: str) -> None:
    if get_rank() == 0:
        _write_line(text, sys.stdout)


def print_scores(scores: Mapping[str, Any]) -> None:
    if "acc" in scores:
        print_info("Against the known classes: ACC {acc:.1%}, NMI {nmi:.1%}, ARI {ari:.1%}".format_map(scores))


def print_warning(text: str) -> None:
    print_error(f"warning: {text}")


def print_error(text: str) -> None:
    if get_rank() == 0:
        _write_line(_format_message(text), sys.stderr)


def print_exception(error: BaseException) -> None:
    """Print the exception that ends the run, on any rank."""
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if get_rank() != 0:
        # Most errors occur on every rank. Rank 0 then prints, and torchrun terminates this process during the delay.
        time.sleep(NONZERO_RANK_ERROR_DELAY_SECONDS)
        text = f"rank {get_rank()}: {text}"
    _write_line(_format_message(f"error: {text}"), sys.stderr)


def _format_message(text: str) -> str:
    return f"{PROGRAM}: " + " ".join(line.strip() for line in text.splitlines())


def _write_line(text: str, stream: TextIO) -> None:
    """Print `text`. Neither an unencodable character nor a closed pipe raises an exception."""
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
