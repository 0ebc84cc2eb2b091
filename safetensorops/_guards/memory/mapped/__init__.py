"""Tensors that lie in mapped files."""
