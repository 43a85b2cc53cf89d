"""The tables of a report, as pandas frames, CSV and LaTeX."""
