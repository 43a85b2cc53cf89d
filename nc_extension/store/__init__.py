"""Reads and writes the run folder, and logs to TensorBoard and Weights & Biases."""
