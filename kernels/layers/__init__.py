"""Triton kernels for the parts of a training step that are neither matrix products nor the loss."""
