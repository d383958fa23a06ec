"""Conversion between nested Python values and JSON plus named tensors."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from divide_fast.data import Array

type RecordEncoder = Callable[[Any], tuple[str, dict[str, Any]]]
"""Maps a dataclass instance to its stored type name and fields."""
type RecordDecoder = Callable[[str, dict[str, Any]], Any]
"""Maps a stored type name and fields to an instance."""


def encode_value(value: Any, name: str, tensors: dict[str, Array], encode_record: RecordEncoder) -> Any:
    """Return `value` as JSON data, and add its numeric arrays to `tensors` under keys that start with `name`."""

    def encode(value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "biuf":
                tensors[name] = np.asarray(value, order="C")
                return {"tensor": name}
            if value.dtype.kind in "mM":
                return {"values": value.astype(np.int64).tolist(), "dtype": str(value.dtype)}
            return {
                "values": [item if type(item) is str else encode(item, name) for item in value.tolist()],
                "dtype": "O",
            }
        if is_dataclass(value):
            type_name, fields = encode_record(value)
            return {"part": type_name} | encode(fields, name)
        if isinstance(value, dict):
            return {"items": [[key, encode(item, f"{name}.{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [encode(item, f"{name}.{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        value = value.item() if isinstance(value, np.generic) else value
        return value if value is None or isinstance(value, int | float) else str(value)

    return encode(value, name)


def decode_value(value: Any, tensors: Mapping[str, Array], decode_record: RecordDecoder) -> Any:
    """Invert `encode_value`."""

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            return tensors[value["tensor"]]
        if "values" in value:
            return np.fromiter(decode(value["values"]), value["dtype"])
        if "tuple" in value:
            return tuple(decode(value["tuple"]))
        fields = {key: decode(item) for key, item in value["items"]}
        return decode_record(value["part"], fields) if "part" in value else fields

    return decode(value)
