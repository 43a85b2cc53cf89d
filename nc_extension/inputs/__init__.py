"""The one place where users' labels, batches, buffers and feature files are interpreted.

They are converted to a few strict types: `Stream`, `Snapshot` and `Stored`. If an input could be
read in two ways, it is refused, and the error names both.
"""
