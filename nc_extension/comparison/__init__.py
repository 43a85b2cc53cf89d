"""Compares a model before and after one fine-tuning, and repairs it."""
