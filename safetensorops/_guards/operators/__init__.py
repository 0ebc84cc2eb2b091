"""Stateless preconditions, a file for each family of kernels."""
