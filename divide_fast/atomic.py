"""Atomic file replacement."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from uuid import uuid4


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file, then rename it to `path`. On failure, `path` is unchanged.

    An existing file's permissions are preserved.
    """
    temporary_path = path.with_name(f".{path.name}.{uuid4().hex[:8]}.partial")
    # The replacement of an existing file is private from its creation until it has that file's permissions.
    mode = 0o600 if path.exists() else 0o666
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        copy_permissions(path, temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def copy_permissions(source: Path, target: Path) -> None:
    """Give `target` the mode, group and, where permitted, owner of `source`, if `source` exists."""
    if not source.exists():
        return
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    if hasattr(os, "chown"):
        with suppress(PermissionError):
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)
    if target.stat().st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG  # The group's permissions must not pass to another group.
    with suppress(PermissionError):  # File systems without modes, such as FAT.
        target.chmod(mode)
