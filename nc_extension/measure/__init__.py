"""Pure functions from tensors to numbers, which use no files, network or settings.

In shapes, n counts samples, K classes and d features. Statistics are in float64.
Features may be on a GPU, and device.py says what is then computed where.
"""
