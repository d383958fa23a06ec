"""AnnData and MuData: objects, .h5ad and .h5mu files, and Zarr stores."""

import re
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from divide_fast.data.missing_rows import find_zero_rows
from divide_fast.io.errors import format_list, format_option
from divide_fast.io.inference import patterns
from divide_fast.io.memory_limits import compute_stored_bytes
from divide_fast.io.options import SourceContext
from divide_fast.io.source_array import IdIndex, SourceArray, SourceContents, convert_to_labels, convert_to_view

# The entries of obsm that are not modalities: embeddings, positions and covariates.
_EMBEDDING = "pca|umap|tsne|lsi|spatial|latent|harmony|scvi"
DERIVED_KEY = re.compile(rf"(?i)x_(?!prot|adt|atac|cite|hto|rna).*|_.*|(.*_)?({_EMBEDDING})(_.*)?")


def is_single_cell(source: object) -> bool:
    return hasattr(source, "obs") and hasattr(source, "obsm")


def read_single_cell(path: Path, context: SourceContext) -> SourceContents:
    """Read only the elements that are needed, so that graphs and unused layers cost nothing."""
    import anndata
    import h5py
    import zarr

    def open_group(group: Any) -> SimpleNamespace:
        raw, obsm, uns = (group.get(key, {}) for key in ("raw", "obsm", "uns"))
        return SimpleNamespace(
            X=group.get("X"),
            layers=group.get("layers", {}),
            raw=SimpleNamespace(X=raw["X"], var=raw["var"]) if hasattr(raw, "keys") and "X" in raw else None,
            obs=_load_element(group["obs"], context),
            var=group["var"],
            obsm={key: _load_element(obsm[key], context) for key in obsm},
            uns={key: _load_element(uns[key], context) for key in uns if getattr(uns[key], "ndim", 0) == 1},
        )

    store: Any = nullcontext(zarr.open(path, mode="r")) if path.is_dir() else h5py.File(path)
    with store as root, warnings.catch_warnings(action="ignore"):
        if not hasattr(root["obs"], "keys"):  # Before version 0.7, obs and obsm were record arrays.
            context.require_memory(compute_stored_bytes(root))
            return convert_single_cell((anndata.read_zarr if path.is_dir() else anndata.read_h5ad)(path), context)
        data = open_group(root)
        if "mod" in root:
            # Early files record the order of the modalities only in the feature masks of varm.
            masks = root.get("varm", {})
            names = sorted(root["mod"], key=lambda name: np.argmax(masks[name][()]) if name in masks else 0)
            names = [name for name in root["mod"].attrs.get("mod-order", names) if name in names]
            data.mod, data.axis = {name: open_group(root["mod"][name]) for name in names}, root.attrs.get("axis", 0)
        return convert_single_cell(data, context)


def _load_element(element: Any, context: SourceContext) -> Any:
    """Return an element in memory, reading it if it is still in a file."""
    if isinstance(element, pd.DataFrame) or not (hasattr(element, "attrs") or hasattr(element, "to_memory")):
        return element
    from anndata.io import read_elem

    context.require_memory(compute_stored_bytes(getattr(element, "group", element)))
    return element.to_memory() if hasattr(element, "to_memory") else read_elem(element)


def convert_single_cell(data: Any, context: SourceContext) -> SourceContents:
    contents, modalities = SourceContents([], _extract_annotations(data.obs, context)), getattr(data, "mod", None)
    if modalities is None:
        contents.views = _extract_main_views(data, context, "X") + _extract_obsm_views(data, context)
    for name, modality in (modalities or {}).items():
        views = _extract_main_views(modality, replace(context, name=name), name)
        contents.views += views or _extract_obsm_views(modality, context)
        contents.annotations += _extract_annotations(modality.obs, context)
    if modalities and data.axis == 1:
        contents.views = [_concatenate_samples(contents.views, context)]
    if omitted := [v.name for v in contents.views if v.requires_request and not context.options.requests_view(v.name)]:
        context.add_note(f"omitted {format_list(omitted)} of obsm; name them in views (--views) to use them")
    return contents


def _get_ids(obs: pd.DataFrame, context: SourceContext) -> IdIndex:
    option = context.get_option("id_column")
    return None if option == "none" else pd.Index(obs[option] if option in obs.columns else obs.index).astype("str")


def _extract_annotations(obs: pd.DataFrame, context: SourceContext) -> list[SourceArray]:
    names = [name for name in obs if patterns.LABEL.fullmatch(str(name)) and obs[name].dtype.kind != "f"]
    names += [name for name in obs if context.options.is_annotation(str(name)) and name not in names]
    ids = _get_ids(obs, context)
    return [SourceArray(context, str(name), convert_to_labels(obs[name].to_numpy(object)), ids) for name in names]


def _extract_main_views(data: Any, context: SourceContext, name: str) -> list[SourceArray]:
    matrices = {"X": data.X, "raw": getattr(data.raw, "X", None)} | {key: data.layers[key] for key in data.layers}
    layers = [key for key, matrix in matrices.items() if key and matrix is not None]
    layer = context.get_option("layer") or (layers[0] if len(layers) == 1 else "X")
    if layer == "X" and not layers:
        return []
    if layer not in layers:
        example = format_option("layer", f"{context.name}={layers[-1] if layers else 'X'}")
        raise context.make_error(f"{name!r} has no layer {layer!r}. Choose one of {format_list(layers)}: {example}.")
    if layer != "X":
        context.add_note(f"read the layer {layer!r} instead of X")
    var = _load_element((data if layer in data.layers or layer == "X" else data.raw).var, context)
    values = convert_to_view(_load_element(matrices[layer], context), context)
    view = SourceArray(context, name, values, _get_ids(data.obs, context))
    return split_by_feature_type(view, var.index, var.get("feature_types") if name == "X" else None) if len(var) else []


def split_by_feature_type(view: SourceArray, names: Any, feature_types: Any) -> list[SourceArray]:
    """Name the features, and return one view per feature type: 10x Genomics stores all modalities in one matrix."""
    codes, types = pd.factorize(pd.Series([] if feature_types is None else feature_types))
    if len(types) < 2 or (codes < 0).any():
        return [replace(view, feature_names=patterns.make_names_unique(map(str, names)))]
    views = []
    for code, name in enumerate(types):
        columns = np.flatnonzero(codes == code)
        views += split_by_feature_type(replace(view, name=name, values=view.values[:, columns]), names[columns], None)
    return views


def _extract_obsm_views(data: Any, context: SourceContext) -> list[SourceArray]:
    views = []
    for key, value in data.obsm.items():
        names = None
        if isinstance(value, pd.DataFrame):
            value = value.select_dtypes(["number", "bool"])
            value = value.drop(columns=[name for name in value if patterns.LABEL.fullmatch(str(name))])
            names, value = patterns.make_names_unique(map(str, value.columns)), value.to_numpy(float, na_value=np.nan)
        if getattr(value, "ndim", 0) != 2 or value.dtype.kind not in "biuf" or not value.shape[1]:
            continue
        view = SourceArray(context, key, convert_to_view(value, context), _get_ids(data.obs, context))
        view.feature_names = names or _find_names_in_uns(data.uns, key, value.shape[1])
        is_derived = bool(DERIVED_KEY.fullmatch(key) or patterns.LABEL.fullmatch(key))
        view.requires_request = is_derived and (data.X is not None or len(data.layers) + len(data.obsm) > 1)
        if not is_derived and (is_zero := find_zero_rows(view.values)).any():
            # scvi-tools fills an unmeasured modality with zeros. Counts this high are never all zero by chance.
            if not is_zero.all() and np.quantile(view.values.sum(axis=1)[~is_zero], 0.05) >= 20:
                view.observed_mask = ~is_zero
            outcome = "kept as observed" if view.observed_mask is None else "treated as missing"
            context.add_note(f"{is_zero.sum():,} cells have only zeros in {key!r}, and were {outcome}")
        views.append(view)
    return views


def _find_names_in_uns(uns: Any, key: str, feature_count: int) -> list[str] | None:
    """Return feature names that are stored apart from their matrix, as protein_names is from protein_expression."""
    stem = key.removeprefix("X_").split("_")[0].lower()
    for name, value in uns.items():
        is_list = isinstance(value, list | np.ndarray | pd.Index) and np.shape(value) == (feature_count,)
        if is_list and stem in name.lower() and all(isinstance(item, str) for item in value):
            return patterns.make_names_unique(map(str, value))
    return None


def _concatenate_samples(views: list[SourceArray], context: SourceContext) -> SourceArray:
    """Stack the members of a MuData with axis=1, which hold different cells and share features."""
    indices = [pd.Index(view.feature_names or []) for view in views]
    shared_names = reduce(lambda left, right: left.intersection(right, sort=False), indices)
    if shared_names.empty:
        raise context.make_error("it has axis=1, but its members share no feature")
    context.add_note(f"stacked the cells of its {len(views)} members, on the {len(shared_names):,} shared features")
    blocks = [view.values[:, index.get_indexer(shared_names)] for view, index in zip(views, indices, strict=True)]
    is_sparse = any(map(sparse.issparse, blocks))
    values = sparse.vstack(list(map(sparse.csr_array, blocks))) if is_sparse else np.vstack(blocks)
    ids = None if views[0].ids is None else views[0].ids.append([view.ids for view in views[1:]])
    return SourceArray(context, "X", values, ids, shared_names.tolist())
