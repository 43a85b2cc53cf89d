"""Reads the models and the data that `nc-extension compare` is given."""
