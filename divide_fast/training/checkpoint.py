"""The state of a fit on disk, so that it can resume."""

import json
import os
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from divide_fast.serialization.tensor_file import (
    CHECKSUM_PLACEHOLDER,
    parse_metadata,
    verify_checksum,
    write_with_checksum,
)

FORMAT_VERSION = 2
VERSION_KEY = "the format version"
SECONDS_BETWEEN_SAVES = 2.0


class Checkpoint:
    """One file in `directory`. Its identity names the data and settings, so that another fit's is refused."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.path = Path(directory) / "checkpoint.safetensors"
        self.identity: dict[str, Any] = {}
        self.due_at = time.monotonic() + SECONDS_BETWEEN_SAVES

    def _read(self) -> tuple[bytes, dict[str, Any]]:
        """Return the file's verified content and its identity."""
        content = self.path.read_bytes()
        try:
            metadata = parse_metadata(self.path, content)
            identity = json.loads(metadata["identity"])
            if "sha256" in metadata or identity[VERSION_KEY] != 1:
                verify_checksum(self.path, content, metadata)
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"{self.path} is damaged or is not a checkpoint; remove it to start again") from None
        if identity[VERSION_KEY] != FORMAT_VERSION:
            raise ValueError(
                f"{self.path} was written by a release with another training recipe (checkpoint format "
                f"{identity[VERSION_KEY]}, now {FORMAT_VERSION}), so it cannot be resumed. Finish the fit with that "
                "release, or remove the file to start again"
            )
        return content, identity

    def stored_identity(self) -> dict[str, Any]:
        return self._read()[1] if self.path.exists() else {}

    def claim(self, identity: dict[str, Any]) -> None:
        self.identity = json.loads(json.dumps({VERSION_KEY: FORMAT_VERSION, **identity}, default=int))
        stored = self.stored_identity() or self.identity
        differences = [
            f"{name} was {stored.get(name)} and is now {self.identity.get(name)}"
            for name in {**stored, **self.identity}
            if stored.get(name) != self.identity.get(name)
        ]
        if differences:
            raise ValueError(
                f"{self.path} belongs to another fit: {'; '.join(differences[:4])}. Use another directory, or remove it"
            )

    def load(self) -> dict[str, Tensor] | None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for partial_file in self.path.parent.glob(f".{self.path.name}.*.partial"):
            partial_file.unlink()
        return load(self._read()[0]) if self.path.exists() else None

    def is_due(self) -> bool:
        return time.monotonic() >= self.due_at

    def save(self, state: dict[str, Tensor]) -> None:
        start = time.monotonic()
        tensors = {name: tensor.to(torch.device("cpu"), copy=True) for name, tensor in state.items()}
        write_with_checksum(self.path, save(tensors, {"identity": json.dumps(self.identity)} | CHECKSUM_PLACEHOLDER))
        end = time.monotonic()
        # A large network or a slow disk saves less often, so that saving takes at most a tenth of the time.
        self.due_at = end + max(SECONDS_BETWEEN_SAVES, 10 * (end - start))
