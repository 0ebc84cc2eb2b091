"""Preconditions for the operators of other libraries."""
