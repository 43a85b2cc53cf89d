"""The only code that imports Mammoth. `command` and `start` wait until a run needs it."""
