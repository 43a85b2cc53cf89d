"""Real fine-tunings of language models that a CPU can make, and the memory that `compare` takes."""
