"""Saving and loading: equal results, no training samples by default, and detection of damage."""

import json
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from divide_fast import CIMICGAN, DIVIDE
from divide_fast.estimators import load_model
from tests.helpers.estimator_cases import make_estimator, make_multiview_blobs, parametrize_methods


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    model = make_estimator(DIVIDE).fit(make_multiview_blobs(distance=2, missing=0.2)[0])
    model.save(path)
    return path, model


def read_all_bytes(path):
    return path.read_bytes() + zlib.decompress(load_file(path)["model"].tobytes())


@parametrize_methods
@pytest.mark.parametrize("include_samples", [False, True])
def test_a_loaded_model_gives_the_same_results(method, include_samples, tmp_path):
    views, _ = make_multiview_blobs(missing=0.2)
    views[0][::7, 1] = np.nan
    days = pd.date_range("2020", periods=120)
    frames = [pd.DataFrame(view, days).add_prefix(prefix) for view, prefix in zip(views, "ab", strict=True)]
    model = make_estimator(method, "auto", without=("walk",), max_steps=6).fit(frames)
    model.save(tmp_path / "model", include_samples=include_samples)
    loaded = load_model(tmp_path / "model")
    assert type(loaded) is method
    public_names = {name for name in vars(model) if not name.startswith("_")}
    for name in public_names - (
        set() if include_samples else {"labels_", "ids_", "embedding_", "confidence_", "batch_"}
    ):
        np.testing.assert_equal(getattr(loaded, name), getattr(model, name), name)
    for call in ("predict", "predict_proba", "transform"):
        np.testing.assert_array_equal(getattr(loaded, call)(frames), getattr(model, call)(frames))
    np.testing.assert_equal(loaded.impute(views), model.impute(views))
    if include_samples:
        np.testing.assert_array_equal(loaded.recluster(5).labels_, model.recluster(5).labels_)


def test_per_sample_state_names_the_option(saved, tmp_path):
    loaded = load_model(saved[0])
    for name in ("labels_", "ids_", "embedding_", "confidence_"):
        assert not hasattr(loaded, name)
        with pytest.raises(AttributeError, match="include_samples=True"):
            getattr(loaded, name)
    with pytest.raises(ValueError, match="include_samples=True"):
        loaded.recluster(2)
    with pytest.raises(ValueError, match="saved without them"):
        loaded.save(tmp_path / "model", include_samples=True)


def test_no_id_is_saved_even_where_ids_name_the_columns(tmp_path):
    views, labels_true = make_multiview_blobs()
    ids = [f"patient-{index:03}" for index in range(120)]
    edges = (np.random.default_rng(0).random((120, 120)) < 0.2) & (labels_true == labels_true[:, None])
    frames = [pd.DataFrame(views[0], ids), pd.DataFrame(1.0 * (edges | edges.T), ids, ids)]
    model = make_estimator(DIVIDE, max_steps=0).fit(frames)
    model.save(tmp_path / "default")
    model.save(tmp_path / "samples", include_samples=True)
    assert b"patient-" not in read_all_bytes(tmp_path / "default")
    assert b"patient-" in read_all_bytes(tmp_path / "samples")
    with safe_open(tmp_path / "samples", "np") as file:
        assert set(file.metadata()) == {"divide_fast_format", "sha256"}
    reordered = [frames[0], frames[1].iloc[:, ::-1]]
    np.testing.assert_array_equal(load_model(tmp_path / "default").transform(reordered), model.embedding_)


@pytest.mark.parametrize(("sample_count", "missing"), [(40, 0.0), (400, 0.4)])
def test_no_stored_vector_is_that_of_a_single_sample(tmp_path, sample_count, missing):
    views, _ = make_multiview_blobs(sample_count, widths=(9, 11), distance=2, missing=missing)
    views[0][0], views[1][0] = 25, -25  # the extreme of every column
    model = make_estimator(DIVIDE, max_steps=4).fit(views)
    standardized = [pca.standardize(view).numpy() for pca, view in zip(model._imputer.pcas, views, strict=True)]
    codes = np.hsplit(np.hstack(standardized) * model._imputer.code_scales, [9])
    encodings = [model.embedding_, *views, *standardized, np.hstack(standardized), *codes]

    def find_sample_vectors(include_samples):
        model.save(tmp_path / "model", include_samples=include_samples)
        names = set()
        for name, tensor in load_file(tmp_path / "model").items():
            for encoding in encodings:
                if tensor.shape[-1:] == encoding.shape[1:] and tensor.dtype.kind == "f":
                    distances = np.abs(tensor.reshape(-1, 1, encoding.shape[1]) - encoding).max(2)
                    names |= {name} if (distances < 1e-4).any() else set()
        return names

    assert not find_sample_vectors(include_samples=False)
    assert find_sample_vectors(include_samples=True)


def test_the_file_size_follows_the_entries_of_a_sparse_view(tmp_path):
    rng, labels_true = np.random.default_rng(0), np.arange(300) % 3
    columns = np.hstack(
        [rng.integers(100, size=(300, 20)) + 100 * labels_true[:, None], rng.integers(2_000_000, size=(300, 21))]
    )
    view = sp.csr_array((np.ones(columns.size), (np.repeat(np.arange(300), 41), columns.ravel())), (300, 2_000_000))
    model = make_estimator(DIVIDE, max_steps=0).fit([view])
    model.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 5e6
    np.testing.assert_array_equal(load_model(tmp_path / "model").predict([view]), model.labels_)


def test_a_new_process_gives_the_same_labels(saved):
    path, model = saved
    code = (
        "from tests.helpers.estimator_cases import *; import sys\n"
        "print(DIVIDE.load(sys.argv[1]).predict(make_multiview_blobs(distance=2, missing=0.2)[0]).tolist())"
    )
    process = subprocess.run(
        [sys.executable, "-c", code, path], cwd=Path(__file__).parents[2], capture_output=True, check=True
    )
    assert json.loads(process.stdout) == model.labels_.tolist()


def test_any_flipped_bit_raises(saved, tmp_path):
    content, rng = saved[0].read_bytes(), np.random.default_rng(0)
    header_end = 8 + int.from_bytes(content[:8], "little")
    version_offset = content.index(b'"divide_fast_format":"') + 22
    offsets = [*range(0, 140, 3), *[version_offset] * 8, header_end - 1, len(content) - 1]
    offsets += [*rng.integers(header_end, size=30), *rng.integers(len(content), size=30)]
    for index, offset in enumerate(offsets):
        damaged = bytearray(content)
        damaged[offset] ^= 1 << index % 8
        (tmp_path / "model").write_bytes(damaged)
        with pytest.raises(ValueError, match=r"damaged|truncated|format version"):
            load_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [({"divide_fast_format": "4"}, r"format version 4.*upgrade"), ({"format": "pt"}, "not a divide_fast model")],
)
def test_a_foreign_file_is_named(saved, tmp_path, metadata, message):
    save_file(load_file(saved[0]), tmp_path / "model", metadata)
    with pytest.raises(ValueError, match=message):
        DIVIDE.load(tmp_path / "model")


@pytest.mark.parametrize("size", [0, 100, -1])
def test_a_truncated_file_is_named(saved, tmp_path, size):
    (tmp_path / "model").write_bytes(saved[0].read_bytes()[:size])
    with pytest.raises(ValueError, match="truncated"):
        DIVIDE.load(tmp_path / "model")


def test_the_other_method_is_named(saved):
    with pytest.raises(ValueError, match="holds a DIVIDE model"):
        CIMICGAN.load(saved[0])
