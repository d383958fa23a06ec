"""Fusion of the views into one embedding per sample."""
