"""Files that are too large or corrupt, and what importing the readers costs."""

import gzip
import subprocess
import sys
from pathlib import Path

import anndata
import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy.io import savemat

from divide_fast.io import load_views, memory_limits


def save_gzip(path, values):
    path.write_bytes(gzip.compress(b"a,b\n" + b"0,1\n" * values.size))


WRITERS = {
    "t.csv.gz": save_gzip,
    "t.npz": lambda path, values: np.savez_compressed(path, X=values),
    "t.mat": lambda path, values: savemat(path, {"X": values}, do_compression=True),
    "t.parquet": lambda path, values: pd.DataFrame(values).add_prefix("f").to_parquet(path),
    "t.h5ad": lambda path, values: anndata.AnnData(values).write_h5ad(path, compression="gzip"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_expands_beyond_memory(tmp_path, monkeypatch, name):
    WRITERS[name](tmp_path / name, np.zeros((10_000, 50)))
    monkeypatch.setattr(memory_limits, "get_available_memory", lambda: 2e6)
    with pytest.raises(MemoryError, match=rf"{name} needs about \d+ MB of memory, but only 2 MB"):
        load_views(tmp_path / name)


def test_stray_cell_far_outside_a_sheet(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD3000"] = 1
    book.save(tmp_path / "t.xlsx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory_limits, "get_available_memory", lambda: 1e9)
        with pytest.raises(MemoryError, match=r"4\.9 GB.*stray cells"):
            load_views(tmp_path / "t.xlsx")


@pytest.mark.parametrize("name", [*WRITERS, "t.xlsx", "t.npy"])
def test_a_truncated_file(tmp_path, name):
    path = tmp_path / name
    others = {"t.xlsx": lambda path, values: pd.DataFrame(values).to_excel(path), "t.npy": np.save}
    (WRITERS | others)[name](path, np.random.default_rng(0).normal(size=(30, 5)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        load_views(path)


def test_absent_and_unknown_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        load_views(tmp_path / "absent.csv")
    (tmp_path / "a.pkl").write_text("x")
    with pytest.raises(ValueError, match=r"a\.pkl.*formats are \.csv"):
        load_views(tmp_path / "a.pkl")


def test_the_readers_import_nothing_heavy():
    code = "import sys, divide_fast.io; print(*{'torch', 'sklearn', 'h5py', 'anndata'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize(
    ("membership", "subdirectory", "names"),
    [
        ("0::/pod/job", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/pod/job", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
@pytest.mark.parametrize("limited_group", ["", "pod", "pod/job"])
def test_container_limit(tmp_path, write_file, monkeypatch, membership, subdirectory, names, limited_group):
    monkeypatch.setattr(memory_limits, "PROC_DIRECTORY", tmp_path / "proc")
    monkeypatch.setattr(memory_limits, "CGROUP_DIRECTORY", tmp_path / "cgroup")
    write_file(membership, "proc/self/cgroup")
    directory = Path("cgroup", subdirectory, limited_group)
    write_file("50000000", directory / names[0])
    write_file("45000000", directory / names[1])
    write_file(f"anon 40000000\n{names[2]} 5000000\n", directory / "memory.stat")
    assert memory_limits.get_available_memory() == 10e6
    np.savez_compressed(tmp_path / "small.npz", X=np.ones((9000, 125)))
    np.savez_compressed(tmp_path / "large.npz", X=np.ones((11000, 125)))
    assert load_views(tmp_path / "small.npz").n_samples == 9000
    with pytest.raises(MemoryError, match="11 MB of memory, but only 10 MB"):
        load_views(tmp_path / "large.npz")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_both_sides_of_an_address_space_limit(write_file):
    small, large = (write_file("a,b\n" + "1,2\n" * count, f"{count}.csv") for count in (10**6, 15 * 10**6))
    code = """
import re, resource, sys
from divide_fast.io import load_views
limit = 1024 * int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1]) + 400 * 10**6
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(load_views(sys.argv[1]).n_samples)
load_views(sys.argv[2])
"""
    result = subprocess.run([sys.executable, "-c", code, small, large], capture_output=True, text=True, check=False)
    assert result.stdout.strip() == "1000000"
    assert "15000000.csv needs about 510 MB of memory" in result.stderr
