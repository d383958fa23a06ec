"""Clustering of an embedding, and assignment of new samples."""
