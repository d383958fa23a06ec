"""Compile the Triton kernels ahead of time, with no GPU, and check their resources.

    python tests/helpers/triton_compile.py [--target 90 gfx942 ...] [--call streaming ...]

The real launchers run on tensors without storage, so each kernel is compiled with the tiles, constants and
alignments that it would get on the device. TRITON_INTERPRET must not be set.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from divide_fast.kernels import tiles
from divide_fast.ops import triton_backend
from divide_fast.ops.protocol import ContrastiveInputs, LossInputs, NeedsGrad, force_strategy

# Bytes of shared memory that one block may use.
LIMITS = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376, "gfx942": 65_536}


@dataclass
class Call:
    """One call of the back end, on tensors without storage."""

    loss: str = "walk"  # a loss without one ("infonce", "clip", "ntxent" or "supcon"), or "nearest"
    n: int = 16384
    d: int = 128
    dtype: torch.dtype = torch.float32
    learned: bool = False  # a tensor temperature
    extras: bool = False  # a mask and negatives
    sets: int = 1
    strategy: str | None = None
    sigma: float = 0.1
    steps: int = 5
    key_grads: bool = False

    def run(self, device="meta"):
        def make_rows(*shape):
            return torch.empty(shape, dtype=self.dtype, device=device)

        n, d = self.n, self.d
        mask, negatives = (make_rows(n).bool(), make_rows(100, d)) if self.extras else (None, None)
        scale = make_rows().float() if self.learned else 0.5
        if self.loss == "nearest":
            triton_backend.find_nearest_rows(make_rows(n, d), mask, 0, n)
            return
        if self.loss != "walk":
            key = make_rows(n, d) if self.loss in ("infonce", "clip") else None
            labels, counts = (make_rows(n).int(), make_rows(n).float()) if self.loss == "supcon" else (None, None)
            inputs = ContrastiveInputs(
                make_rows(n, d), key, negatives, mask, labels, counts, scale, self.loss == "clip"
            )
            triton_backend.compute_loss_and_grads(inputs, 1 / n, NeedsGrad(True, key is not None, False, self.learned))
            return
        query, key = make_rows(self.sets, n, d), make_rows(n, d)
        inputs = LossInputs(query, key, None, mask, negatives, scale, self.sigma, self.steps, 0.5)
        with force_strategy(self.strategy):
            output = triton_backend.forward(inputs, True, self.key_grads)
            if self.key_grads:
                triton_backend.compute_key_grads(inputs, output.loss, output.lse, output.backward_cache)


BF16 = {"dtype": torch.bfloat16, "learned": True}
# These reach every entry of the table with the most that a kernel may load under it.
CALLS = {
    "cached": Call(),
    "streaming": Call(strategy="streaming", sets=2, key_grads=True),
    "small": Call(n=1024),
    "fit": Call(n=256, d=64, dtype=torch.bfloat16, sets=2, extras=True),
    "tiny": Call(n=300, strategy="streaming", steps=2),
    "tiny-cached": Call(n=300, d=448, steps=2),
    "squaring": Call(n=1024, strategy="squaring"),
    "split": Call(sigma=0.01, learned=True, extras=True, key_grads=True),
    "wide": Call(d=512, n=2048),
    "wide-split": Call("clip", d=768, learned=True, extras=True),
    "clip": Call("clip", **BF16),
    "supcon": Call("supcon", **BF16, extras=True),
    "nearest": Call("nearest"),
    "wide-infonce": Call("infonce", n=32768, d=768, **BF16),
    "wide-ntxent": Call("ntxent", d=768, **BF16),
}
# sm_90 must also be free of spills, which depend on the width and the tiles.
HOPPER_CALLS = {
    f"{name}-{n}x{d}": replace(CALLS[name], n=n, d=d)
    for name in ("cached", "streaming", "split", "clip")
    for n, d in ((1024, 128), (16384, 64))
} | {
    "huge": Call(n=262144, key_grads=True),
    "huge-supcon": Call("supcon", n=262144, **BF16),
    "infonce": Call("infonce", **BF16),
    "widest": Call(d=1152, steps=7),
    "narrowest": Call(n=77, d=1),
}


def count_spills(compiled):
    """Spilled registers on AMD, and bytes of stack per thread on NVIDIA."""
    if "amdgcn" in compiled.asm:
        return int(re.search(r"vgpr_spill_count:\s*(\d+)", compiled.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def has_operand_race(ttgir, stage_count):
    """Return whether a pipelined copy can overwrite a tile that one of Hopper's asynchronous dots is still reading.

    Triton gives a loaded tile one buffer too few if anything but a dot reads it too, such as a row sum.
    """
    buffer_counts = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xf16", ttgir)
    return "pendings = 1" in ttgir and any(int(count) < stage_count for count in buffer_counts)


def compile_call(architecture, call):
    """The kernels that a call launches on an architecture, compiled, by their hashes."""
    amd = isinstance(architecture, str)
    target = GPUTarget("hip", architecture, 64) if amd else GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: architecture,  # Triton keeps compiled kernels by device
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    kernels, run = {}, triton.JITFunction.run

    def compile_only(kernel, *args, **options):
        compiled = run(kernel, *args, **options | {"warmup": True})
        kernels[compiled.hash] = compiled

    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(tiles, "get_hardware", lambda device: tiles.Hardware(architecture, 132, 80 * 2**30)),
    ):
        call.run()
    return kernels


def check(architecture, name, call):
    """Print the resources of each kernel of a call. Returns whether all are within bounds."""
    passed = True
    for compiled in compile_call(architecture, call).values():
        shared, spilled = compiled.metadata.shared, count_spills(compiled)
        fits = shared <= LIMITS[architecture] and not (spilled and architecture == 90 and call.d in (64, 128))
        fits &= (getattr(compiled.metadata, "tmem_size", 0) or 0) <= 512  # Blackwell's tensor memory
        fits &= not has_operand_race(compiled.asm["ttgir"], compiled.metadata.num_stages)
        passed &= fits
        verdict = "ok" if fits else "FAILED"
        print(
            f"{architecture:>6} {name:25} {compiled.name:26} shared {shared:6} spills {spilled:4} {verdict}", flush=True
        )
    return passed


def main():
    targets = {str(architecture): architecture for architecture in LIMITS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", nargs="+", choices=targets, default=targets)
    parser.add_argument("--call", nargs="+", choices=CALLS | HOPPER_CALLS, metavar="NAME")
    args = parser.parse_args()
    results = []
    for target in args.target:
        names = args.call or (CALLS | HOPPER_CALLS if target == "90" else CALLS)
        results += [check(targets[target], name, (CALLS | HOPPER_CALLS)[name]) for name in names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
