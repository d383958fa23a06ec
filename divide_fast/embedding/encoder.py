"""The fitted mapping from raw views to the fused embedding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from divide_fast.batch_correction import group_rows_by_batch
from divide_fast.data import Array, MultiViewData, make_row_chunks
from divide_fast.data.validation import select_rows
from divide_fast.embedding.fusion import Fusion
from divide_fast.models.network import Network
from divide_fast.preprocessing.preprocessor import Preprocessor
from divide_fast.progress import track_progress
from divide_fast.tensors import CPU, to_array, to_tensor

CPU_CHUNK_ROWS = 2048
DEVICE_CHUNK_VALUES = 1 << 25


@dataclass
class Encoder:
    preprocessor: Preprocessor
    network: Network
    fusion: Fusion

    def __call__(self, data: MultiViewData, device: torch.device = CPU) -> Array:
        """Return the embedding, computed in row chunks on `device`, where the network must be."""
        encoder = Encoder(self.preprocessor.add_batches(data, device), self.network, self.fusion)
        chunks = _split_rows(data.n_samples, max(self.preprocessor.feature_counts), device)
        if len(chunks) == 1:
            return to_array(encoder._embed_chunk(data, device))
        # The correction has a fixed cost for each batch in a chunk, so the rows are visited grouped by batch.
        order = None if data.batch is None else np.concatenate([*group_rows_by_batch(data.batch).values()])
        embedding = np.empty(0)
        for rows in track_progress(chunks, "embedding", unit="chunk"):
            indices = rows if order is None else order[rows]
            chunk = encoder._embed_chunk(select_rows(data, indices), device)
            if rows.start == 0:
                embedding = np.empty((data.n_samples, chunk.shape[1]), np.float32)
            if order is None:
                torch.from_numpy(embedding[rows]).copy_(chunk)
            else:
                embedding[indices] = to_array(chunk)
        return embedding

    def _embed_chunk(self, data: MultiViewData, device: torch.device) -> Tensor:
        data = self.preprocessor.mask_uninformative(data)
        features = self.preprocessor(data, device)
        inputs = self.preprocessor.to_network_inputs(features, self.network.feature_counts)
        learned = self.network.embed(inputs, to_tensor(data.mask, device))
        return self.fusion(learned, features, data.mask)


def embed_views(network: Network, inputs: Sequence[Tensor], mask: Array) -> list[Tensor]:
    """Return the network's embedding of each view, computed in row chunks."""
    device = inputs[0].device
    chunks = [
        network.embed([x[rows] for x in inputs], to_tensor(mask[rows], device))
        for rows in _split_rows(len(mask), max(x.shape[1] for x in inputs), device)
    ]
    return [torch.cat(parts) for parts in zip(*chunks, strict=True)]


def _split_rows(row_count: int, feature_count: int, device: torch.device) -> list[slice]:
    """Return chunks whose activations fit a CPU's cache, or amortize a GPU's launches."""
    if device.type == "cpu":
        return make_row_chunks(row_count, max(feature_count, (1 << 22) // CPU_CHUNK_ROWS))
    size = max(1, DEVICE_CHUNK_VALUES // max(feature_count, 256))
    return [slice(start, min(start + size, row_count)) for start in range(0, row_count, size)]
