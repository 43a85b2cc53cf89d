"""Decides what is measured and when. Nothing here depends on which loop trains the model."""
