"""Reading and writing a model as one safetensors file, without pickle."""

import os
import zlib
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load, save

from divide_fast.serialization import format_v1, format_v2
from divide_fast.serialization.saved_model import SavedModel
from divide_fast.serialization.tensor_file import (
    CHECKSUM_PLACEHOLDER,
    parse_metadata,
    verify_checksum,
    write_with_checksum,
)

FORMAT_VERSION = 3


def write_model(path: str | os.PathLike[str], model: SavedModel) -> None:
    metadata = {"divide_fast_format": str(FORMAT_VERSION)} | CHECKSUM_PLACEHOLDER
    write_with_checksum(Path(path), save(format_v2.encode_model(model), metadata))


def read_model(path: str | os.PathLike[str]) -> SavedModel:
    """Read a file of any format version. Raises ValueError if it is damaged or newer than this release."""
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    content = path.read_bytes()
    metadata = parse_metadata(path, content)
    version = str(metadata.get("divide_fast_format", ""))
    if not version.isdecimal():
        raise ValueError(f"{path} is not a divide_fast model: it has no format version")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade divide-fast"
        )
    if int(version) != 1:
        verify_checksum(path, content, metadata)
    try:
        tensors = {name: array.copy() for name, array in load(content).items()}
        if int(version) == 1:
            return format_v1.decode_model(metadata, tensors)
        return format_v2.decode_model(tensors, int(version))
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a model file ({error})") from None
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise make_corruption_error(path, error) from None


def make_corruption_error(path: str | os.PathLike[str], error: Exception) -> ValueError:
    reason = f"it lacks the field {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
    return ValueError(f"{path} is damaged: {reason}")
