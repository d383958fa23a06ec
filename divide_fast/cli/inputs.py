"""The input files of a subcommand."""

from argparse import Namespace
from pathlib import Path


def list_input_paths(args: Namespace) -> list[Path]:
    """Return every path that may be an input, so that no result file overwrites one."""
    arguments = [*args.files, *(value for value in (args.labels, args.batch, args.mask) if value)]
    # In FILE:COLUMN and FILE:FOLD, each prefix that ends before a colon may be a path.
    return [Path(text[:end]) for text in arguments for end, character in enumerate(f"{text}:") if character == ":"]
