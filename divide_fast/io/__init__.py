"""Reading views from files, and writing results back to AnnData and MuData objects."""

from divide_fast.io.annotation import annotate
from divide_fast.io.load import load_views
from divide_fast.io.summary import describe

__all__ = ["annotate", "describe", "load_views"]
