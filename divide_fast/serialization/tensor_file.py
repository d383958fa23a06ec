"""safetensors files with a SHA-256 checksum that covers every byte, the header included."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from divide_fast.atomic import write_atomically

CHECKSUM_PLACEHOLDER = {"sha256": "0" * 64}
"""The metadata entry that `write_with_checksum` fills in."""
_HEADER_OFFSET = 8


def write_with_checksum(path: Path, content: bytes) -> None:
    """Write a serialized safetensors file, whose metadata includes CHECKSUM_PLACEHOLDER, atomically."""
    checksum = hashlib.sha256(content).hexdigest()
    write_atomically(path, content.replace(_format_entry(CHECKSUM_PLACEHOLDER["sha256"]), _format_entry(checksum), 1))


def parse_metadata(path: Path, content: bytes) -> dict[str, str]:
    """Return the metadata in the header of the safetensors file `content`."""
    header_size = int.from_bytes(content[:_HEADER_OFFSET], "little")
    try:
        header: dict[str, Any] = json.loads(content[_HEADER_OFFSET : _HEADER_OFFSET + header_size])
        return dict(header.get("__metadata__", {}))
    except (ValueError, AttributeError, TypeError):
        raise ValueError(f"{path} is truncated or is not a safetensors file: its header is not valid JSON") from None


def verify_checksum(path: Path, content: bytes, metadata: Mapping[str, str]) -> None:
    """Raise ValueError unless `content` is byte for byte what `write_with_checksum` wrote."""
    checksum = metadata.get("sha256", "")
    original = content.replace(_format_entry(checksum), _format_entry(CHECKSUM_PLACEHOLDER["sha256"]), 1)
    if hashlib.sha256(original).hexdigest() != checksum:
        raise ValueError(f"{path} is damaged or truncated: its SHA-256 checksum does not match its content")


def _format_entry(checksum: str) -> bytes:
    return f'"sha256":"{checksum}"'.encode()
