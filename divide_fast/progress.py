"""Progress bars on stderr. Stages report progress unconditionally; `enable_progress` decides whether it is shown."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

from tqdm import tqdm

_enabled = ContextVar("progress_enabled", default=False)


@contextmanager
def enable_progress(enabled: bool = True) -> Iterator[None]:
    """Show or hide the progress of this thread's stages. Nothing is shown where stderr is not a terminal."""
    token = _enabled.set(enabled)
    try:
        yield
    finally:
        _enabled.reset(token)


def track_progress[T](
    items: Iterable[T], description: str, *, unit: str = "step", total: int | None = None, initial: int = 0
) -> Iterable[T]:
    """Return `items`, with a progress bar if progress is enabled."""
    if not _enabled.get():
        return items
    return tqdm(items, description, total, leave=False, disable=None, unit=unit, initial=initial)


@contextmanager
def show_stage(description: str) -> Iterator[None]:
    """Show `description` while a stage without a loop of its own runs. Also usable as a decorator."""
    with (
        tqdm(desc=description, bar_format="{desc} ...", leave=False, disable=None) if _enabled.get() else nullcontext()
    ):
        yield
