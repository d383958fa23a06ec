import errno
from pathlib import Path

import pytest

from divide_fast.report.output_directory import OutputDirectory

FILE_NAMES = ("a.csv", "b.json")
EXISTING_FILES = {"a.csv": "old", "b.json": "old", "notes.txt": "mine"}


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def write_files(path, force=True, before_commit=lambda: None):
    with OutputDirectory(path, FILE_NAMES, force).stage_files() as staging_directory:
        for name in FILE_NAMES:
            (staging_directory / name).write_text("new")
        before_commit()


def raise_disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def populated_directory(tmp_path):
    for name, text in EXISTING_FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_force_replaces_only_the_results(populated_directory):
    with pytest.raises(FileExistsError, match="--force"):
        write_files(populated_directory, force=False)
    assert read_directory(populated_directory) == EXISTING_FILES
    write_files(populated_directory)
    assert read_directory(populated_directory) == {"a.csv": "new", "b.json": "new", "notes.txt": "mine"}


def test_force_keeps_the_permissions_of_replaced_files(populated_directory):
    (populated_directory / "a.csv").chmod(0o600)
    (populated_directory / "b.json").chmod(0o664)
    write_files(populated_directory)
    assert [(populated_directory / name).stat().st_mode & 0o777 for name in FILE_NAMES] == [0o600, 0o664]


def test_a_full_disk_leaves_existing_results(populated_directory):
    with pytest.raises(OSError, match=r"cannot write to .*: No space left"):
        write_files(populated_directory, before_commit=raise_disk_full)
    assert read_directory(populated_directory) == EXISTING_FILES


def test_a_failure_leaves_no_new_directory(tmp_path):
    OutputDirectory(tmp_path / "new" / "deep", FILE_NAMES).check()
    with pytest.raises(OSError, match="No space left"):
        write_files(tmp_path / "new" / "deep", before_commit=raise_disk_full)
    assert read_directory(tmp_path) == {}


@pytest.mark.parametrize("move_index", range(4))
@pytest.mark.parametrize("completes", [False, True])
def test_ctrl_c_between_any_two_moves_restores_existing_results(
    populated_directory, monkeypatch, move_index, completes
):
    replace, calls = Path.replace, iter(range(100))

    def replace_or_interrupt(source, target):
        should_interrupt = next(calls) == move_index
        if completes or not should_interrupt:
            replace(source, target)
        if should_interrupt:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", replace_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_files(populated_directory)
    assert read_directory(populated_directory) == EXISTING_FILES


def test_concurrently_written_results_are_kept(tmp_path):
    with pytest.raises(FileExistsError):
        write_files(tmp_path, force=False, before_commit=lambda: (tmp_path / "a.csv").write_text("theirs"))
    assert read_directory(tmp_path) == {"a.csv": "theirs"}


def test_force_replaces_a_symlink_and_not_its_target(populated_directory):
    (populated_directory / "a.csv").unlink()
    (populated_directory / "a.csv").symlink_to(populated_directory / "notes.txt")
    write_files(populated_directory)
    assert read_directory(populated_directory) == {"a.csv": "new", "b.json": "new", "notes.txt": "mine"}


def test_check_rejects_unsafe_targets_despite_force(populated_directory):
    with pytest.raises(FileExistsError, match="is an input"):
        OutputDirectory(populated_directory, FILE_NAMES, force=True).check(
            [populated_directory / ".." / populated_directory.name / "a.csv"]
        )
    with pytest.raises(NotADirectoryError):
        OutputDirectory(populated_directory / "notes.txt" / "out", FILE_NAMES, force=True).check()
    (populated_directory / "inner" / "a.csv").mkdir(parents=True)
    with pytest.raises(IsADirectoryError):
        OutputDirectory(populated_directory / "inner", FILE_NAMES, force=True).check()
