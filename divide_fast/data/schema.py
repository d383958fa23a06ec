"""The views and columns that a model was fitted on, and the matching of new data to them."""

import hashlib
import secrets
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from divide_fast.data.dataset import Array, MultiViewData, View
from divide_fast.data.validation import (
    ParsedInput,
    attach_arguments,
    check_values,
    describe_view,
    get_default_name,
    is_small_and_finite,
    parse_input,
)

ABSENT = -1
"""In `ViewMatch.columns`: a fitted column that the new data lacks."""
ABSENT_CATEGORY = -2
"""In `ViewMatch.columns`: the indicator of a category that no new sample has, which is 0."""


@dataclass(frozen=True)
class ViewMatch:
    """A fitted view's location in new data: fitted column j is `columns[j]` of view `source`; None means j."""

    source: int
    columns: Array | None


@dataclass(frozen=True)
class MatchedInput:
    """New data as given (`parsed`), and in the fitted order of views and columns (`data`)."""

    parsed: ParsedInput
    matches: list[ViewMatch | None]
    data: MultiViewData


@dataclass
class Schema:
    """`is_sparse` marks the views in which a missing cell counts as zero. `id_names` are the fit's ID columns.

    If `salt` is set, the feature names of `hashed_views` are salted digests.
    """

    view_names: list[str]
    feature_names: list[list[str] | None]
    feature_counts: list[int]
    is_sparse: list[bool]
    id_names: list[str]
    hashed_views: list[int]
    salt: str | None = None

    @classmethod
    def from_data(cls, data: MultiViewData, is_sparse: list[bool], id_names: list[str]) -> Self:
        """Views whose columns are named after samples, such as adjacency matrices, become `hashed_views`."""
        feature_counts = [view.shape[1] for view in data.views]
        square_views = [v for v, names in enumerate(data.feature_names) if names and 2 * len(names) > data.n_samples]
        ids = set() if data.ids is None or not square_views else set(map(str, data.ids.tolist()))
        hashed_views = [v for v in square_views if 2 * len(ids & {*(data.feature_names[v] or ())}) > feature_counts[v]]
        return cls(data.view_names, data.feature_names, feature_counts, is_sparse, id_names, hashed_views)

    def anonymize(self) -> Self:
        """Return a schema that matches the same data, and holds no sample ID among its feature names."""
        if self.salt is not None or not self.hashed_views:
            return self
        schema = replace(self, salt=secrets.token_hex(16))
        schema.feature_names = [names and schema._encode_names(names, v) for v, names in enumerate(self.feature_names)]
        return schema

    def get_readable_names(self) -> list[list[str] | None]:
        return [None if self.salt and v in self.hashed_views else names for v, names in enumerate(self.feature_names)]

    def match_input(self, Xs: Any, mask: Any, batch: Any, estimator_name: str) -> MatchedInput:
        """Validate new data, and arrange it in the fitted order. Warns if fitted columns are absent."""
        if mask is None and batch is None and self._is_fitted_layout(Xs):
            observed_mask = np.ones((len(Xs[0]), len(Xs)), bool)
            data = MultiViewData(list(Xs), observed_mask, self.view_names, self.get_readable_names())
            data = data if all(map(is_small_and_finite, Xs)) else check_values(data)
            parsed = ParsedInput(data, data.views, [[] for _ in Xs], [], False, False)
            return MatchedInput(parsed, [ViewMatch(source, None) for source in range(len(Xs))], data)
        parsed = parse_input(Xs, self._all_feature_names, self.id_names)
        if parsed.is_single_table:
            matches = self._match_single_table(parsed.data, estimator_name)
            data = attach_arguments(self._arrange(parsed.data, matches), mask, batch, parsed.ids_are_index)
        else:
            matches = self._match_views(parsed.data)
            data = self._arrange(attach_arguments(parsed.data, mask, batch, parsed.ids_are_index), matches)
        self._check_absent_columns(matches)
        return MatchedInput(parsed, matches, check_values(data))

    def _is_fitted_layout(self, Xs: Any) -> bool:
        """Whether `Xs` is a list of float arrays of the fitted widths, which needs no conversion or matching."""
        if (
            type(Xs) is not list
            or not Xs
            or not all(type(x) is np.ndarray and x.dtype.kind == "f" and x.size for x in Xs)
        ):
            return False
        return [x.shape for x in Xs] == [(*Xs[0].shape[:1], count) for count in self.feature_counts]

    @cached_property
    def _name_sets(self) -> list[set[str]]:
        return [set(names or ()) for names in self.feature_names]

    @cached_property
    def _all_feature_names(self) -> set[str]:
        return set().union(*self._name_sets)

    def _encode_names(self, names: list[str], view_index: int) -> list[str]:
        if self.salt is None or view_index not in self.hashed_views:
            return names
        return [hashlib.sha256(f"{self.salt}{name}".encode()).hexdigest()[:24] for name in names]

    def _match_views(self, data: MultiViewData) -> list[ViewMatch | None]:
        matches: list[ViewMatch | None] = [None] * len(self.view_names)
        for source, view in enumerate(data.views):
            if view.shape[1] == 0:
                continue
            view_index = self._identify_view(data, source)
            if previous := matches[view_index]:
                raise ValueError(
                    f"{describe_view(data, previous.source)} and {describe_view(data, source)} "
                    f"both match the fitted view {self.view_names[view_index]!r}"
                )
            matches[view_index] = ViewMatch(source, self._match_columns(data, source, view_index))
        return matches

    def _match_single_table(self, table: MultiViewData, estimator_name: str) -> list[ViewMatch | None]:
        """Locate every view in one table: by column names where both sides have them, or else by position."""
        (names,), feature_count = table.feature_names, table.views[0].shape[1]
        if not names or not all(self.feature_names):
            if feature_count != (expected_count := sum(self.feature_counts)):
                raise ValueError(
                    f"X has {feature_count} features, but {estimator_name} is expecting {expected_count} features "
                    "as input. To pass some of the views, give a list with None for the others"
                )
            if len(self.view_names) == 1:
                return [ViewMatch(0, None)]
            return [
                ViewMatch(0, part) for part in np.split(np.arange(feature_count), np.cumsum(self.feature_counts)[:-1])
            ]
        # A name that several views share is matched in order of appearance.
        matches: list[ViewMatch | None] = []
        consumed_counts: Counter[str] = Counter()
        for view_index, fitted_names in enumerate(self.feature_names):
            columns = _locate_names(fitted_names or [], self._encode_names(names, view_index), consumed_counts)
            matches.append(ViewMatch(0, columns) if (columns >= 0).any() else None)
        given_counts = Counter(names)
        if any(0 < given_counts[name] < count for name, count in consumed_counts.items()):
            return self._match_views(table)  # names that views share are ambiguous unless all occurrences are given
        return matches if any(matches) else [ViewMatch(0, np.full(count, ABSENT)) for count in self.feature_counts]

    def _identify_view(self, data: MultiViewData, source: int) -> int:
        """Column names decide first, then the view's name, then its position (if unnamed) or its feature count."""
        name, names, feature_count = data.view_names[source], data.feature_names[source], data.views[source].shape[1]
        is_unnamed = name == get_default_name(source)
        candidates = list(range(len(self.view_names)))
        if names:
            shared_counts = [
                len(fitted.intersection(self._encode_names(names, v))) for v, fitted in enumerate(self._name_sets)
            ]
            overlaps = [
                count / len(fitted) if 2 * count > min(len(fitted), len(names)) else 0
                for count, fitted in zip(shared_counts, self._name_sets, strict=True)
            ]
            if best := max(overlaps):
                candidates = [
                    v for v in candidates if overlaps[v] == best or (not is_unnamed and self.view_names[v] == name)
                ]
                if len(candidates) == 1:
                    return candidates[0]
        if not is_unnamed and name in self.view_names:
            return self.view_names.index(name)
        if (is_unnamed or self.view_names[0] == get_default_name(0)) and len(data.views) == len(self.view_names):
            return source
        candidates = [v for v in candidates if self.feature_counts[v] == feature_count]
        if len(candidates) == 1:
            return candidates[0]
        fitted = zip(self.view_names, self.feature_counts, strict=True)
        raise ValueError(
            f"cannot tell which fitted view {describe_view(data, source)} ({feature_count} columns) is; the model has "
            f"{', '.join(f'{view_name!r} ({count} columns)' for view_name, count in fitted)}. "
            "Name it as in the fit, or pass all views in order, with None for an absent one"
        )

    def _match_columns(self, data: MultiViewData, source: int, view_index: int) -> Array | None:
        fitted_names, names = self.feature_names[view_index], data.feature_names[source]
        if fitted_names is not None and names is not None and fitted_names != names:
            return _locate_names(fitted_names, self._encode_names(names, view_index), Counter())
        if (feature_count := data.views[source].shape[1]) != (fitted_count := self.feature_counts[view_index]):
            raise ValueError(
                f"{describe_view(data, source)} has {feature_count} columns, but was fitted with {fitted_count}"
            )
        return None

    def _arrange(self, data: MultiViewData, matches: list[ViewMatch | None]) -> MultiViewData:
        views, mask = [], np.zeros((data.n_samples, len(matches)), bool)
        for view_index, match in enumerate(matches):
            if match is None:
                views.append(sp.csr_array((data.n_samples, self.feature_counts[view_index])))
            else:
                views.append(_select_columns(data.views[match.source], match.columns, self.is_sparse[view_index]))
                mask[:, view_index] = data.mask[:, match.source]
        return MultiViewData(views, mask, self.view_names, self.get_readable_names(), data.ids, batch=data.batch)

    def _check_absent_columns(self, matches: list[ViewMatch | None]) -> None:
        messages = []
        for view_index, match in enumerate(matches):
            if match is None or match.columns is None or not len(absent := np.flatnonzero(match.columns == ABSENT)):
                continue
            names = self.get_readable_names()[view_index]
            examples = [names[column] if names else int(column) for column in absent[:3]]
            message = (
                f"{self.view_names[view_index]!r} lacks {len(absent)} of its {len(match.columns)} fitted columns "
                f"({', '.join(map(repr, examples))}{', ...' * (len(absent) > 3)})"
            )
            if 2 * len(absent) > len(match.columns):
                raise ValueError(f"{message}, and at least half are required. Add them, or leave that view out")
            messages.append(message)
        if messages:
            warnings.warn(f"{'; '.join(messages)}. They are treated as missing values", stacklevel=2)


def _locate_names(fitted_names: list[str], names: list[str], consumed_counts: Counter[str]) -> Array:
    """Return each fitted name's index in `names`. `consumed_counts` tracks the occurrences already matched."""
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        positions.setdefault(name, []).append(position)
    encoded_columns = {name.partition("=")[0] for name in names if "=" in name}
    columns = np.empty(len(fitted_names), np.int64)
    for column, name in enumerate(fitted_names):
        occurrences = positions.get(name, [])
        if consumed_counts[name] < len(occurrences):
            columns[column] = occurrences[consumed_counts[name]]
        else:
            columns[column] = ABSENT_CATEGORY if "=" in name and name.partition("=")[0] in encoded_columns else ABSENT
        consumed_counts[name] += 1
    return columns


def _select_columns(view: View, columns: Array | None, is_sparse: bool) -> View:
    if columns is None:
        return view
    if columns[0] >= 0 and (np.diff(columns) == 1).all():
        return view if len(columns) == view.shape[1] else view[:, columns[0] : columns[-1] + 1]
    selected = view[:, columns.clip(0)]
    if sp.issparse(view):
        selected.data[columns[selected.indices] < 0] = 0
        selected.eliminate_zeros()
        selected.sort_indices()
        if is_sparse or not (columns == ABSENT).any():
            return selected
        selected = selected.toarray()
    if columns.min() < 0:
        selected = selected.astype(np.result_type(view.dtype, np.float32), copy=False)
        # A row in which every given cell is NaN stays a missing row.
        selected[:, columns == ABSENT_CATEGORY] = np.where(np.isnan(selected[:, columns >= 0]).all(1), np.nan, 0)[
            :, None
        ]
        selected[:, columns == ABSENT] = np.nan
    return selected
