"""Classifiers that learn from class statistics. They need no run folder and no settings."""
