"""Parsed tables, and their conversion to feature matrices."""
