"""Triton kernels and their launchers. `docs/gpu.md` explains the design."""
