"""Multilayer perceptrons and Adam: C++ on CPUs, Triton on GPUs, and plain PyTorch elsewhere."""
