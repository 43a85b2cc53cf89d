"""The training loops that drive a run: the built-in loop, Mammoth's, and a user's own."""
