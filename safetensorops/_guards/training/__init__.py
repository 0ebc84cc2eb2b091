"""Faults of the training loop, which lie between calls."""
