"""Real fine-tunings that a CPU can make, on which `compare` is set against interpolation."""
