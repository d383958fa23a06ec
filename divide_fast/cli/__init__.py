"""The `divide-fast` command. Each subcommand's module is imported lazily, so `--help` is fast."""

import gc
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from divide_fast.cli import console
from divide_fast.cli.parser import build_parser

# Bad input, a failed fit, a full disk or a missing extra. Other exceptions propagate.
EXPECTED_ERRORS = (ValueError, TypeError, OSError, RuntimeError, ImportError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = build_parser().parse_args(argv)
    if console.get_rank() != 0 and args.command not in ("cluster", "demo"):
        return 0  # Only training is distributed.
    from divide_fast.progress import enable_progress

    try:
        with warnings.catch_warnings(), enable_progress(console.get_rank() == 0):
            warnings.showwarning = lambda message, *_, **__: console.print_warning(str(message))
            import_command = _import_without_collecting if argv is None else import_module
            import_command(f"{__name__}.{args.command}").run(args)
    except KeyboardInterrupt:
        resumable = getattr(args, "checkpoint", None)
        console.print_error("interrupted" + ("; run the same command to resume" if resumable else ""))
        return 130
    except EXPECTED_ERRORS as error:
        if args.traceback:
            raise
        console.print_exception(error)
        return 1
    return 0


def _import_without_collecting(name: str) -> ModuleType:
    """Import a module, and exempt all objects so far from garbage collection, in a process that the command owns.

    The libraries' objects live until exit. Scanning them, during the import and at exit, takes over a second.
    """
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
