"""Inference of headers, orientation and the roles of columns and variables."""
