"""Files that earlier releases wrote. Never regenerate the fixtures: they stand for what users have stored."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from divide_fast.estimators import load_model

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("name", ["divide", "cimic-gan"])
def test_format_version_1_opens(name):
    model = load_model(FIXTURES / f"{name}-v1.safetensors")
    with np.load(FIXTURES / "v1.npz") as stored:
        views = [stored[f"view{v}"] for v in range(3)]
        np.testing.assert_array_equal(model.predict(views), stored[f"{name} labels"])
        np.testing.assert_allclose(model.transform(views), model.embedding_, atol=1e-4)
        np.testing.assert_allclose(model.impute(views)[0], stored[f"{name} imputed"], atol=1e-2)
    assert model.recluster(2).n_clusters_ == 2


@pytest.mark.parametrize("name", ["named", "sparse", "divide-paper", "cimic-gan-paper"])
def test_format_version_1_predicts_as_when_saved(name):
    model = load_model(FIXTURES / f"{name}-v1.safetensors")
    with np.load(FIXTURES / "v1-variants.npz") as file:
        stored = dict(file)
    Xs = [stored["a"], stored["b"]]
    if name == "named":
        ids = [f"patient {index:02}" for index in range(60)]
        assert (model.ids_.tolist(), model.view_names_, model.feature_names_[0][4]) == (ids, ["a", "b"], "a4")
        Xs = {view: pd.DataFrame(stored[view], ids).add_prefix(view).iloc[:, ::-1] for view in "ab"}
    elif name == "sparse":
        Xs = [sp.csr_array(stored["words"]), sp.csr_array(stored["links"]), stored["a"]]
    np.testing.assert_allclose(model.transform(Xs), stored[f"{name} embedding"], atol=1e-4)
    np.testing.assert_allclose(model.predict_proba(Xs), stored[f"{name} probabilities"], atol=2e-3)
    np.testing.assert_array_equal(model.predict(Xs), model.labels_)
    imputed = np.asarray(model.impute(Xs)[-1])[:, :: -1 if name == "named" else 1]
    np.testing.assert_allclose(imputed, stored[f"{name} imputed"], rtol=1e-3, atol=1e-2)
    assert len(set(model.recluster(2).labels_)) == 2


def test_format_version_1_is_saved_again_only_with_its_samples(tmp_path):
    model = load_model(FIXTURES / "named-v1.safetensors")
    with pytest.raises(ValueError, match="include_samples=True"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    model.save(tmp_path / "model", include_samples=True)
    loaded = load_model(tmp_path / "model")
    with np.load(FIXTURES / "v1-variants.npz") as stored:
        Xs = [stored["a"], stored["b"]]
    np.testing.assert_array_equal(loaded.ids_, model.ids_)
    np.testing.assert_array_equal(loaded.predict_proba(Xs), model.predict_proba(Xs))
    np.testing.assert_equal(loaded.impute(Xs), model.impute(Xs))


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (lambda tensors, header: header.pop("model"), "model"),
        (lambda tensors, header: tensors.pop("model.readout.anchors"), "model.readout.anchors"),
        (lambda tensors, header: header.update(model=header["model"].replace('"root"', '"x"')), "root"),
    ],
)
def test_a_missing_field_of_format_version_1_is_named(tmp_path, change, field):
    path = FIXTURES / "named-v1.safetensors"
    with safe_open(path, "np") as file:
        tensors, header = load_file(path), file.metadata()
    change(tensors, header)
    save_file(tensors, tmp_path / "model", header)
    with pytest.raises(ValueError, match=f"lacks the field '{field}'"):
        load_model(tmp_path / "model")


@pytest.mark.parametrize("name", ["divide", "cimic-gan"])
def test_format_version_2_predicts_as_when_saved(name):
    model = load_model(FIXTURES / f"{name}-v2.safetensors")
    inputs, expected = dict(np.load(FIXTURES / "v1-variants.npz")), dict(np.load(FIXTURES / "v2.npz"))
    if name == "divide":  # sparse counts, a graph and sentinels, saved without samples
        inputs["a"][[22, 31, 40, 47], 2] = -999
        Xs, arguments = [sp.csr_array(inputs["words"]), sp.csr_array(inputs["links"]), inputs["a"]], {}
    else:  # two batches, saved with samples
        arguments = {"batch": np.arange(60) // 30}
        Xs = [inputs["a"] + 3 * arguments["batch"][:, None], inputs["b"]]
        assert model.ids_.tolist() == [f"patient {index:02}" for index in range(60)]
    for method_name, tolerance in (
        ("transform", 1e-3),
        ("predict", 0),
        ("predict_proba", 1e-2),
        ("score_samples", 0.04),
    ):
        actual = getattr(model, method_name)(Xs, **arguments)
        np.testing.assert_allclose(actual, expected[f"{name} {method_name}"], atol=tolerance)
    np.testing.assert_allclose(model.impute(Xs)[-1], expected[f"{name} impute"], rtol=1e-2, atol=1e-2)
    if name == "cimic-gan":
        assert len(set(model.recluster(2).labels_)) == 2


def test_format_version_3_predicts_as_when_saved():
    model, stored = load_model(FIXTURES / "divide-v3.safetensors"), np.load(FIXTURES / "v3.npz")
    Xs = [stored["a"], stored["b"]]  # with zeros, and with column means, for missing views
    np.testing.assert_allclose(model.transform(Xs), stored["transform"], atol=1e-3)
    np.testing.assert_array_equal(model.predict(Xs), stored["predict"])
    np.testing.assert_allclose(model.impute(Xs)[1], stored["impute"], rtol=1e-2, atol=1e-2)
