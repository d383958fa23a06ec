"""The variables of a .mat, .npz or .npy file: joining their splits, and their roles as views, labels and masks."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from divide_fast.data import Array
from divide_fast.io.errors import format_list, format_option
from divide_fast.io.inference import patterns
from divide_fast.io.inference.masks import MASK_NAME, is_numeric_array
from divide_fast.io.options import SourceContext
from divide_fast.io.source_array import SourceArray, convert_to_labels, is_discrete, is_integral

DATA_NAME = re.compile(r"(?i)xs?|data|fea|feats?|features?|views?")
LABEL_NAME = re.compile(r"(?i)(.*_)?(ys?|gt|gnd)_?\d*|.*(label|truth).*|l|lab|lbls?|(true_?)?class_?(ids?)?")
SPLIT_ORDER = {"tr": 0, "va": 1, "tu": 1, "de": 1, "te": 2, "ts": 2}
_SPLIT_NAME = re.compile(
    r"(?i)[_.]?(train(?:ing)?|valid(?:ation)?|test(?:ing)?)[_.]?"
    r"|(?:^|[_.]|(?<=^[xy])|(?<=\d))(tr|trn|val|tune|dev|te|ts|tst)(?:$|[_.]|(?=\d))"
)


@dataclass
class VariableRoles:
    """One file's variables by role. The sample axis of the matrices is still undetermined."""

    context: SourceContext
    matrices: dict[str, Any] = field(default_factory=dict)
    optional_names: set[str] = field(default_factory=set)  # Views only if they have the others' sample count.
    request_only_names: set[str] = field(default_factory=set)
    annotations: list[SourceArray] = field(default_factory=list)
    vectors: dict[str, Array] = field(default_factory=dict)
    masks: dict[str, Any] = field(default_factory=dict)


def _convert_to_vector(value: Any) -> Array | None:
    """Return a row, a column, or a cell array of strings or scalars as a 1-D array, and None for anything else."""
    if isinstance(value, list):
        if not all(isinstance(item, str) or (is_numeric_array(item) and np.prod(item.shape) == 1) for item in value):
            return None
        value = np.array([item if isinstance(item, str) else item.item() for item in value])
    if not getattr(value, "shape", ()) or np.prod(value.shape) != max(value.shape) or not max(value.shape):
        return None
    vector = np.ravel(value.toarray() if sparse.issparse(value) else value)
    return vector.astype(str) if vector.dtype.kind == "S" else vector


def extract_labels(name: str, value: Any, context: SourceContext) -> Array | None:
    """Return labels that are stored as a vector, as one copy of it per view, or as a one-hot matrix."""
    if (vector := _convert_to_vector(value)) is not None:
        return vector
    if isinstance(value, list):
        copies = [copy for item in value if (copy := extract_labels(name, item, context)) is not None]
        if not copies or len(copies) < len(value):
            return None
        if any(len(copy) == len(copies[0]) and (copy != copies[0]).any() for copy in copies):
            raise context.make_error(f"{name} has different labels for each view, so the samples are not aligned")
        return copies[0]
    if not is_numeric_array(value) or value.ndim != 2 or np.prod(value.shape) > 1 << 28:
        return None
    matrix = value.toarray() if sparse.issparse(value) else value
    for rows in sorted((matrix, matrix.T), key=len, reverse=True):
        if np.isin(rows[:100], (-1, 0, 1)).all() and ((rows == 1).sum(axis=1) == 1).all():
            return rows.argmax(axis=1)
        if (rows[:100] == rows[:100, :1]).all() and is_discrete(rows[:, 0]):  # One copy for each view.
            return rows[:, 0]
    return None


def classify_variables(variables: dict[str, Any], context: SourceContext) -> VariableRoles:
    roles, options = VariableRoles(context), context.options
    cell_arrays, matrices = {}, {}
    for name, value in variables.items():
        is_requested = name in options.views or name in options.fitted_schema
        if context.is_listed("drop", name) or (not is_requested and _add_if_annotation(name, value, roles)):
            continue
        vector = _convert_to_vector(value)
        # A vector can be a view of one feature, or of one sample.
        is_alone = len(variables) == 1 and vector is not None and (len(vector) < 4 or not is_discrete(vector))
        is_named = len(variables) > 1 and DATA_NAME.fullmatch(re.sub(r"_*\d+$", "", name))
        if not is_requested and MASK_NAME.fullmatch(name) and _is_mask(value):
            roles.masks[name] = value
        elif isinstance(value, list) and vector is None and value and all(map(is_numeric_array, value)):
            cell_arrays[name] = value
        elif is_numeric_array(value) and (vector is None or is_requested or is_alone or is_named):
            matrices[name] = value
        elif vector is not None and len(vector) > 1:
            roles.vectors[name] = vector
        elif value is None or isinstance(value, list) or np.iscomplexobj(value):
            context.add_note(f"skipped {name!r}, which is not a real matrix or a row of them")

    main_names = [name for name in cell_arrays if DATA_NAME.fullmatch(name)][:1] or list(cell_arrays)
    for name, cell_array in cell_arrays.items():
        roles.matrices |= (views := {f"{name}{index}": matrix for index, matrix in enumerate(cell_array)})
        roles.request_only_names.update([] if name in main_names else views)
    stems = [re.sub(r"\d+", "", name) for name in matrices]
    for name in sorted(matrices, key=patterns.make_natural_sort_key) if len(set(stems)) < len(stems) else matrices:
        roles.matrices[name] = matrices[name]
        if cell_arrays:
            roles.request_only_names.add(name)
        elif stems.count(re.sub(r"\d+", "", name)) == 1 and not DATA_NAME.fullmatch(name):
            roles.optional_names.add(name)
    if omitted := [name for name in roles.matrices if name in roles.request_only_names - set(options.views)]:
        context.add_note(f"omitted {format_list(omitted)}; name them in views (--views) to use them")
    if len(variables) == len(roles.matrices) == 1 and not cell_arrays and not options.views:
        name, matrix = roles.matrices.popitem()
        roles.matrices[name if name in options.fitted_schema else context.name] = matrix
    if not (roles.matrices or roles.annotations or any(map(is_discrete, roles.vectors.values()))):
        remedy = f" Pass its masks with the data, as {format_option('mask', f'{context}:0')}." if roles.masks else ""
        raise context.make_error(f"it holds no numeric matrix of features, only {format_list([*variables])}.{remedy}")
    return roles


def _add_if_annotation(name: str, value: Any, roles: VariableRoles) -> bool:
    """Return whether a variable holds labels or batches. A matrix of measurements named Y is a view."""
    context, is_requested = roles.context, roles.context.options.is_annotation(name)
    if not (is_requested or LABEL_NAME.fullmatch(name) or patterns.LABEL.fullmatch(name)):
        return False
    labels = extract_labels(name, value, context)
    if labels is not None and (is_requested or labels.dtype.kind != "f" or is_integral(labels)):
        values = convert_to_labels(labels)
        roles.annotations.append(SourceArray(context, name, values, is_whole_file=context.name == name))
    elif is_requested:
        raise context.make_error(f"{name!r} is not a vector of labels or a one-hot matrix")
    elif labels is None and len(name.rstrip("_0123456789")) == 1 and not _is_mask(value):
        return False
    else:
        context.add_note(f"omitted {name!r}: named like labels, but not one class per sample")
    return True


def _is_mask(value: Any) -> bool:
    """Return whether a variable holds flags or sample indices, or is a cell array of either."""
    if isinstance(value, list):
        return bool(value) and all(map(_is_mask, value))
    if not isinstance(value, np.ndarray) or not is_numeric_array(value):
        return False
    return is_integral(value) if value.size == max(value.shape) else bool(np.isin(value[:1000], (-1, 0, 1)).all())


def join_splits(variables: dict[str, Any], context: SourceContext) -> dict[str, Any]:
    groups = defaultdict(list)
    for name in variables:
        if match := _SPLIT_NAME.search(name):
            stem = "_".join(filter(None, (name[: match.start()], name[match.end() :]))) or "X"
            groups[stem].append((SPLIT_ORDER[(match[1] or match[2])[:2].lower()], name))
    splits = {stem: [name for _, name in sorted(group)] for stem, group in groups.items() if len(group) > 1}
    # The first split's sample count is an axis length that all its arrays have.
    first_splits = [variables[names[0]] for names in splits.values()]
    arrays = [item for value in first_splits for item in (value if isinstance(value, list) else [value])]
    shapes = [set(array.shape) for array in arrays if max(getattr(array, "shape", ()), default=0) > 1]
    joined = {name: value for name, value in variables.items() if not any(name in names for names in splits.values())}
    for stem, names in splits.items():
        try:
            if stem not in variables:
                joined[stem] = _concatenate([variables[name] for name in names], set.intersection(*shapes or [set()]))
        except ValueError:
            raise context.make_error(f"the splits {', '.join(names)} have incompatible shapes") from None
    if splits:
        example = " then ".join(next(iter(splits.values())))
        context.add_note(f"joined the training and test splits of {len(splits)} variables, as in {example}")
    return joined


def _concatenate(splits: list[Any], sample_counts: set[int]) -> Any:
    first = splits[0]
    if isinstance(first, list):
        if all(isinstance(item, str) for item in first):
            return [item for split in splits for item in split]
        return [_concatenate(list(items), sample_counts) for items in zip(*splits, strict=True)]
    if not getattr(first, "shape", ()):
        return None
    differing_axes = [axis for axis in range(first.ndim) if len({split.shape[axis] for split in splits}) > 1]
    sample_axes = [axis for axis in range(first.ndim) if first.shape[axis] in sample_counts - {1}]
    axis = (differing_axes or sample_axes or [0])[0]
    if any(map(sparse.issparse, splits)):
        return (sparse.hstack if axis else sparse.vstack)(splits)
    return np.concatenate(splits, axis=axis)
