"""The parts of benchmarks/experiments.py."""
