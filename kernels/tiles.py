"""Tile settings per architecture. They fit each one's shared memory; nothing is tuned at run time."""

from functools import cache, lru_cache
from typing import Literal, NamedTuple, get_args

import torch

MAX_FUSED_DIM = 128  # the widest rows that a program holds in registers beside its accumulator
MAX_SPLIT_COUNT = 16
MIN_PEELED_TILES = 16

# The inner loops. Of the loss: "softmax" with a mean key, "lse" without, and "gradient". Of a walk step: "streamed",
# "filling" the matrix too, and on a "stored" one. "split" and "split stored" load low parts too. "scores" is a matmul.
Loop = Literal["softmax", "lse", "gradient", "streamed", "filling", "stored", "split", "split stored", "scores"]


class Tiles(NamedTuple):
    """One program's tile of an n x n matrix, and the compiler's options for it."""

    rows: int
    columns: int
    warps: int
    stages: int
    resident: int = 1  # programs that share one multiprocessor
    descriptors: bool = False  # load through tensor descriptors (TMA)


def _make_table(fused: Tiles, split: Tiles, scores: Tiles) -> dict[Loop, Tiles]:
    table: dict[Loop, Tiles] = dict.fromkeys(get_args(Loop), fused)
    return table | {"split": split, "split stored": split, "scores": scores}


TILE_TABLE: dict[str, dict[Loop, Tiles]] = {
    "sm_90": {
        "softmax": Tiles(64, 128, 4, 3, resident=2),
        "lse": Tiles(64, 128, 4, 3, resident=2),
        "gradient": Tiles(64, 64, 4, 3, resident=3),
        "split": Tiles(64, 64, 4, 2, resident=2),
        "streamed": Tiles(128, 128, 8, 3, descriptors=True),
        "filling": Tiles(128, 128, 8, 3, descriptors=True),
        "stored": Tiles(128, 64, 8, 4),
        "split stored": Tiles(128, 64, 8, 4),
        "scores": Tiles(128, 128, 8, 3),
    },
    "163 KiB": _make_table(Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 2), Tiles(128, 128, 8, 3)),
    "99 KiB": _make_table(Tiles(128, 32, 8, 3), Tiles(64, 32, 4, 2), Tiles(128, 64, 8, 3)),
    "64 KiB": _make_table(Tiles(128, 32, 4, 2), Tiles(64, 32, 4, 1), Tiles(64, 64, 4, 2)),
}
# On sm_90, for at most _MAX_SMALL_ROWS rows, where short tiles keep more multiprocessors busy.
SMALL_TILES: dict[Loop, Tiles] = {
    "softmax": Tiles(64, 64, 4, 3),
    "lse": Tiles(64, 64, 4, 3),
    "gradient": Tiles(64, 64, 4, 3),
    "streamed": Tiles(64, 64, 4, 3),
    "filling": Tiles(64, 64, 4, 3),
    "stored": Tiles(64, 128, 4, 4),
    "split stored": Tiles(64, 64, 4, 4),
    "scores": Tiles(64, 64, 4, 3),
}
_MAX_SMALL_ROWS = 2048


class Hardware(NamedTuple):
    """What the launchers need to know about a device."""

    architecture: int | str  # such as 90 or "gfx942"
    sm_count: int
    memory: int
    padding: int = 128  # row counts are rounded up to this, so that every tile is whole
    # Tensor cores truncate their accumulator, which biases a sum by 7e-9 per term. Longer sums have a second level.
    max_sum_length: int = 32768

    def pad(self, row_count: int) -> int:
        return -(-row_count // self.padding) * self.padding

    def pad_range(self, start: int, stop: int) -> range:
        return range(start - start % self.padding, self.pad(stop))

    def divide_sum(self, terms: range) -> list[range]:
        """Divide `terms` into nearly equal ranges of whole tiles, of at most `max_sum_length` each."""
        length = self.pad(-(-len(terms) // -(-len(terms) // self.max_sum_length)))
        return [terms[start : start + length] for start in range(0, len(terms), length)]


@cache
def get_hardware(device: torch.device) -> Hardware:
    if device.type == "cpu":  # Triton's interpreter, which is slow on padding
        return Hardware("interpreter", sm_count=1, memory=2**32, padding=64)
    gpu = torch.cuda.get_device_properties(device)
    architecture = gpu.gcnArchName.partition(":")[0] if torch.version.hip else 10 * gpu.major + gpu.minor
    return Hardware(architecture, gpu.multi_processor_count, gpu.total_memory)


def get_tile_family(architecture: int | str) -> str:
    """Return the key of `TILE_TABLE`, which is named for the shared memory that it needs."""
    if isinstance(architecture, str) or architecture < 80:
        return "64 KiB"
    return {80: "163 KiB", 90: "sm_90", 100: "163 KiB"}.get(architecture, "99 KiB")


def next_power_of_2(x: int) -> int:
    return 1 << (x - 1).bit_length()


def pad_dim(d: int) -> int:
    """Round up to a power of two within MAX_FUSED_DIM, else to a multiple of 64."""
    return max(16, next_power_of_2(d)) if d <= MAX_FUSED_DIM else -(-d // 64) * 64


def select_tiles(gpu: Hardware, loop: Loop, row_count: int) -> Tiles:
    if gpu.architecture == "interpreter":
        return Tiles(gpu.padding, gpu.padding, 4, 1)
    if gpu.architecture == 90 and row_count <= _MAX_SMALL_ROWS and loop in SMALL_TILES:
        return SMALL_TILES[loop]
    return TILE_TABLE[get_tile_family(gpu.architecture)][loop]


def select_row_tiles(gpu: Hardware, dim: int) -> Tiles:
    """Return the tiles of a kernel without a dot, whose programs hold whole rows of `dim` entries."""
    columns = next_power_of_2(dim)
    if gpu.architecture == "interpreter":
        return Tiles(gpu.padding, columns, 4, 1)
    return Tiles(min(16, max(1, 1024 // columns)), columns, min(16, max(4, columns // 512)), 1)


def select_stored_dim(gpu: Hardware, row_count: int, dim: int) -> int:
    """Return how many of the `dim` features one program of a stored step takes."""
    is_small = gpu.architecture == 90 and row_count <= _MAX_SMALL_ROWS and row_count * dim <= 2**17
    return min(dim & -dim, 32 if is_small else 128)


def should_use_library(gpu: Hardware, row_count: int, dim: int) -> bool:
    """Return whether a stored step is faster as a library matmul and a second launch than as one Triton kernel."""
    return dim > MAX_FUSED_DIM and (row_count > _MAX_SMALL_ROWS or gpu.architecture != 90)


@lru_cache(maxsize=1024)
def count_splits(gpu: Hardware, tiles: Tiles, program_count: int, column_count: int, merge_cost: float = 0.0) -> int:
    """Return how many programs should share the columns of each of `program_count` tiles of a result.

    Costs are in iterations of the inner loop. `merge_cost` is that of a launch that only split columns need.
    """
    tile_count, slot_count = column_count // tiles.columns, gpu.sm_count * tiles.resident

    def estimate_cost(split_count: int) -> float:
        waves = program_count * split_count / slot_count
        # Each program fills its pipeline, and writes a partial result that another kernel reads.
        return -(-waves // 1) * (-(-tile_count // split_count) + 2) + 2 * waves + (split_count > 1) * merge_cost

    return min(range(1, min(MAX_SPLIT_COUNT, tile_count) + 1), key=estimate_cost)


def should_peel(tiles: Tiles, column_count: int, split_count: int) -> bool:
    """Return whether a program's diagonal lies in one tile, and its loop is long enough to gain from peeling that."""
    return tiles.columns >= tiles.rows and column_count // tiles.columns // split_count >= MIN_PEELED_TILES
