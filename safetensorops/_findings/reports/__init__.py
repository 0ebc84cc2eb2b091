"""Report files: JSON Lines, one file a process. docs/production.md specifies the format."""

VARIABLE = "SAFETENSOROPS_REPORT"
SUFFIX = ".jsonl"

VERSION = 1
"""Raised only when a field changes its meaning or goes. Readers pass over fields and kinds that they do not know."""
