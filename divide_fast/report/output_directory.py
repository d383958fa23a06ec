"""All-or-nothing writing of a set of files into a directory."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from divide_fast.atomic import copy_permissions


@dataclass(frozen=True)
class OutputDirectory:
    """The destination of the files `file_names`. Other files in it are never modified.

    A directory that contains one of `conflicting_names` is rejected even with `force`.
    """

    path: Path
    file_names: Sequence[str]
    force: bool = False
    conflicting_names: Sequence[str] = ()

    def check(self, inputs: Sequence[Path] = ()) -> None:
        """Raise OSError if the files cannot be written or would overwrite one of `inputs`. Create nothing."""
        for target in self._list_existing_files():
            if target.exists() and any(source.exists() and target.samefile(source) for source in inputs):
                raise FileExistsError(f"{target} is an input and would be replaced; choose another directory with -o")
        self._check_replaceable()
        existing_ancestor = next(
            directory for directory in (self.path, *self.path.parents) if os.path.lexists(directory)
        )
        if not existing_ancestor.is_dir():
            raise NotADirectoryError(f"{existing_ancestor} is not a directory; choose another with -o")
        with self._rewrite_os_errors(), tempfile.TemporaryFile(dir=existing_ancestor, buffering=0) as probe:
            probe.write(b"\0")

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield a staging directory. On success, move its files to `path`; on failure, roll back."""
        self._check_replaceable()
        created_directories = [directory for directory in (self.path, *self.path.parents) if not directory.exists()]
        try:
            with self._rewrite_os_errors():
                self.path.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=self.path) as name:
                    yield Path(name)
                    self._commit_files(Path(name))
        except BaseException:
            for directory in created_directories:
                with suppress(OSError):
                    directory.rmdir()
            raise

    def _commit_files(self, staging_directory: Path) -> None:
        for name in self.file_names:
            # Some file systems report a full disk only here.
            with (staging_directory / name).open("rb+") as file:
                os.fsync(file.fileno())
            copy_permissions(self.path / name, staging_directory / name)
        self._check_replaceable()  # Another run may have finished in the meantime.
        # The backup is outside the staging directory, so that it survives a failed rollback.
        backup_directory = Path(tempfile.mkdtemp(prefix=".earlier-", dir=self.path))
        moves = [(target, backup_directory / target.name) for target in self._list_existing_files()]
        moves += [(staging_directory / name, self.path / name) for name in self.file_names]
        try:
            for source, target in moves:
                source.replace(target)
        except BaseException:
            for source, target in reversed(moves):
                if not os.path.lexists(source):
                    target.replace(source)
            backup_directory.rmdir()
            raise
        shutil.rmtree(backup_directory, ignore_errors=True)

    def _list_existing_files(self) -> list[Path]:
        return [self.path / name for name in self.file_names if os.path.lexists(self.path / name)]

    def _check_replaceable(self) -> None:
        for name in self.conflicting_names:
            if (self.path / name).exists():
                raise FileExistsError(
                    f"{self.path} holds the results of a fit ({name}), which predictions must not replace; "
                    "choose another directory with -o"
                )
        for target in self._list_existing_files():
            if target.is_dir():
                raise IsADirectoryError(f"{target} is a directory; move it, or choose another directory with -o")
            if not self.force:
                raise FileExistsError(f"{target} exists; replace it with --force, or choose another directory with -o")

    @contextmanager
    def _rewrite_os_errors(self) -> Iterator[None]:
        """Re-raise system errors with `path` in the message, instead of a staging path."""
        try:
            yield
        except OSError as error:
            if error.errno is None:
                raise
            raise OSError(error.errno, f"cannot write to {self.path}: {os.strerror(error.errno)}") from error
