"""Public files, as their authors saved them, against the catalog and their clean copies."""

import json

import numpy as np
import pytest
from scipy import sparse

from divide_fast.io import load_views


def test_every_file_matches_the_catalog(shared_data, subtests):
    for entry in json.loads((shared_data / "catalog.json").read_text()):
        if entry["name"] in ("handwritten_folds", "banking77") or not entry["files"][0].startswith("raw"):
            continue
        with subtests.test(entry["name"]):
            raw, clean = ([shared_data / f for f in entry["files"] if f[:3] == kind] for kind in ("raw", "npz"))
            data = load_views(*raw, labels="diet" if entry["name"] == "nutrimouse" else None)
            assert [view.shape for view in data.views] == [(entry["n_samples"], d) for d in entry["view_dims"]]
            assert (None if data.labels is None else len(set(data.labels))) == entry["n_classes"]
            for clean_copy in map(np.load, clean):
                assert len(set(zip(data.labels, clean_copy["y"], strict=True))) == entry["n_classes"]
                for index, view in enumerate(data.views):
                    values = view.astype("f4").toarray() if sparse.issparse(view) else view.astype("f4")
                    assert np.array_equal(values, clean_copy[f"view{index}"])


def test_missing_views(shared_data):
    raw = shared_data / "raw"
    assert load_views(raw / "ngs_incomplete.mat").mask.sum(axis=0).tolist() == [374, 372, 378]
    mask = f"{raw / 'handwritten_folds.mat'}:9"
    assert load_views(raw / "handwritten.mat", views=range(5), mask=mask).mask.sum(axis=0).tolist() == [1400] * 5
    with pytest.raises(ValueError, match="--views 0,1,2,3,4"):
        load_views(raw / "handwritten.mat", mask=mask)


def test_two_label_files_need_the_option(shared_data):
    with pytest.raises(ValueError, match=r"diet.*genotype.*--labels"):
        load_views(*sorted((shared_data / "raw" / "nutrimouse").iterdir()))
