"""The one place where users' labels, batches, buffers and feature files are interpreted.

They leave it as a few strict types: `Stream`, `Snapshot` and `Stored`. Where two readings are
possible, the input is refused and both are named.
"""
