"""Imputation of missing views and cells in their original units."""
