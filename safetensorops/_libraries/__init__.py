"""Preconditions for other libraries, which use only the public API and import none of those libraries."""
