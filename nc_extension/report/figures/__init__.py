"""The figures of a report. catalog.py lists them."""
