"""The options of `load_views`, and the context that applies them to one source and collects its diagnostics."""

import csv
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from divide_fast.io.errors import InputError, format_list, format_option
from divide_fast.io.inference.patterns import normalize_name
from divide_fast.io.memory_limits import check_memory

type SourceOption = str | int | Sequence[str] | Mapping[Any, Any] | None
type ListOption = str | float | Iterable[str | float] | None
type Keywords = dict[str, Any]
type FittedSchema = Mapping[str, Sequence[str] | int]

ALL_SOURCES = ""
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz")
CHOICES = {"samples_in": ("rows", "columns"), "decimal": ("point", "comma")}


class Reference(NamedTuple):
    source: Any  # A path, an array, a pandas object or None.
    name: str | None  # A column, variable or fold.


@dataclass(frozen=True)
class Options:
    by_source: Mapping[str, Mapping[str, str]]  # For each keyword, its value by source name or for ALL_SOURCES.
    references: Mapping[str, Reference]  # For labels, batch and mask.
    infer_labels: bool
    fitted_schema: FittedSchema
    views: tuple[str, ...]
    drop: tuple[str, ...]
    categorical: tuple[str, ...]
    na_values: tuple[str, ...]

    @classmethod
    def parse(cls, by_source: Keywords, lists: Keywords, references: Keywords, schema: FittedSchema) -> Self:
        infer_labels = not (isinstance(references["labels"], str) and references["labels"].lower() == "none")
        parsed = {keyword: _parse_reference(value) for keyword, value in references.items()}
        parsed |= {} if infer_labels else {"labels": Reference(None, None)}
        if parsed["mask"].source is None and parsed["mask"].name is not None:
            raise FileNotFoundError(f"{format_option('mask', parsed['mask'].name)}: no such file")
        values = {keyword: _parse_source_option(keyword, value) for keyword, value in by_source.items()}
        return cls(values, parsed, infer_labels, schema, **{key: parse_list(value) for key, value in lists.items()})

    @cached_property
    def fitted_columns(self) -> set[str]:
        """The normalized names of the columns that the model was fitted on."""
        features = [name for names in self.fitted_schema.values() if not isinstance(names, int) for name in names]
        return {normalize_name(column) for name in features for column in (name, name.partition("=")[0])}

    @cached_property
    def annotation_names(self) -> set[str]:
        return {normalize_name(name) for key, (_, name) in self.references.items() if name and key != "mask"}

    def is_annotation(self, name: str) -> bool:
        """Return whether `labels` or `batch` selects this name."""
        return normalize_name(name) in self.annotation_names

    def requests_view(self, name: str) -> bool:
        return name in self.fitted_schema or normalize_name(name) in map(normalize_name, self.views)


def _parse_reference(value: Any) -> Reference:
    """Split FILE, FILE:NAME or NAME, where FILE is an existing path. An in-memory value has no name."""
    if not isinstance(value, str | Path) or Path(value).is_file():
        return Reference(Path(value) if isinstance(value, str) else value, None)
    file, _, name = str(value).rpartition(":")
    return Reference(Path(file), name) if file and Path(file).exists() else Reference(None, str(value))


def parse_list(value: ListOption) -> tuple[str, ...]:
    """Return the items of "a,b" or ["a", "b"]. An item that contains a comma is quoted, as in CSV."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [] if value is None else [value]
    rows = csv.reader(map(str, items), skipinitialspace=True)
    return tuple(item.strip() for row in rows for item in row if item.strip())


def join_list(items: Iterable[str]) -> str:
    """The inverse of `parse_list`."""
    return ",".join('"' + item.replace('"', '""') + '"' if "," in item else item for item in items)


def _parse_source_option(keyword: str, option: SourceOption) -> dict[str, str]:
    """Convert VALUE, FILE=VALUE, a list of those, or {file: value} to values by source."""
    if isinstance(option, Mapping):
        return {str(source): _validate_value(keyword, value) for source, value in option.items()}
    is_column_list = keyword == "pivot" and option and not any("," in item for item in option)  # type: ignore[union-attr]
    items = [option] if isinstance(option, str | int) or is_column_list else option or []
    pairs = (item.rpartition("=") if isinstance(item, str) else (ALL_SOURCES, "", item) for item in items)
    return {source: _validate_value(keyword, value) for source, _, value in pairs}


def _validate_value(keyword: str, option: object) -> str:
    value = join_list(option) if isinstance(option, list | tuple) else str(option)
    if value.lower() in ("none", *CHOICES.get(keyword, ())):
        value = value.lower()
    value = {".": "point", ",": "comma"}.get(value, value) if keyword == "decimal" else value
    if value not in CHOICES.get(keyword, [value]):
        raise InputError(f"{keyword} must be {' or '.join(map(repr, CHOICES[keyword]))}, not {value!r}")
    if keyword == "header" and value != "none" and not (value.isdecimal() and int(value) > 0):
        raise InputError(f"header must be a line number, counted from 1, or 'none', not {value!r}")
    if keyword == "pivot" and value != "none" and len(parse_list(value)) not in (3, 4):
        raise InputError(f"pivot must name the columns SAMPLE,FEATURE,VALUE[,VIEW], or be 'none', not {value!r}")
    return value


def split_file_name(path: Path) -> tuple[str, str]:
    """Return the stem and the lowercase extension, ignoring a compression suffix."""
    path = path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path
    return path.stem, path.suffix.lower()


@dataclass
class Diagnostics:
    notes: list[str] = field(default_factory=list)
    excluded_views: list[str] = field(default_factory=list)
    used_options: set[tuple[str, str]] = field(default_factory=set)  # The (keyword, name) pairs that matched.

    def check_options_used(self, options: Options) -> None:
        """Raise for a misspelled source or column name."""
        for keyword, values in options.by_source.items():
            if unused := [source for source in values if source and (keyword, source) not in self.used_options]:
                raise InputError(f"{keyword} is set for {format_list(unused)}, which is no file it applies to")
        for keyword, names in (("drop", options.drop), ("categorical", options.categorical)):
            if unused := [name for name in names if (keyword, name) not in self.used_options]:
                raise InputError(f"{format_option(keyword, unused[0])} names no column of these files")


@dataclass(frozen=True)
class SourceContext:
    name: str  # Of a file or object, or of one sheet or modality of it.
    options: Options
    diagnostics: Diagnostics
    thread_count: int
    path: Path | None = None
    sheet: str | None = None

    def __str__(self) -> str:
        location = str(self.path or self.name)
        return f"{location}, sheet {self.sheet!r}" if self.sheet else location

    def is_same_source(self, other: "SourceContext") -> bool:
        return bool(self.path and other.path and self.path.samefile(other.path) and self.sheet == other.sheet)

    def get_option(self, keyword: str) -> str | None:
        """Return the value of a per-source option."""
        values = self.options.by_source[keyword]
        aliases = [self.name, *([self.path.name, split_file_name(self.path)[0]] if self.path else [])]
        for source in values:
            if source and (source in aliases or (self.path and Path(source).resolve() == self.path.resolve())):
                self.diagnostics.used_options.add((keyword, source))
                return values[source]
        return values.get(ALL_SOURCES)

    def is_listed(self, keyword: str, column: str) -> bool:
        """Return whether the option `drop` or `categorical` lists this column."""
        matches = [name for name in getattr(self.options, keyword) if normalize_name(name) == normalize_name(column)]
        self.diagnostics.used_options.update((keyword, name) for name in matches)
        return bool(matches)

    def is_excluded(self, view: str) -> bool:
        """Return whether `views` omits this view. Indices cannot be resolved until every view is known."""
        requested = [normalize_name(name) for name in self.options.views]
        if requested and not any(map(str.isdecimal, requested)) and normalize_name(view) not in requested:
            self.diagnostics.excluded_views.append(view)
        return view in self.diagnostics.excluded_views

    def format_option(self, keyword: str, value: object) -> str:
        """Format an option that applies to this source only."""
        return format_option(keyword, f"{self.path.name if self.path and not self.sheet else self.name}={value}")

    def map_in_threads[T](self, function: Callable[..., T], *arguments: Sequence[Any]) -> list[T]:
        with ThreadPoolExecutor(self.thread_count) as pool:
            return list((pool.map if min(self.thread_count, len(arguments[0])) > 1 else map)(function, *arguments))

    def require_memory(self, byte_count: float, advice: str = "Save it as .npy, or as a sparse matrix.") -> None:
        check_memory(byte_count, str(self), advice)

    def make_error(self, message: str) -> InputError:
        return InputError(f"{self}: {message}")

    def add_note(self, message: str) -> None:
        self.diagnostics.notes.append(f"{self.name}: {message}")
