"""Measures runs of LAMDA-PILOT, with the same two functions as for PyCIL."""

from nc_extension.integrations.pycil import attach, measuring

__all__ = ["attach", "measuring"]
