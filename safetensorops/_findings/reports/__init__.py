"""Report files: JSON Lines, one file a process. docs/report-format.md specifies the format."""

VARIABLE = "SAFETENSOROPS_REPORT"
SUFFIX = ".jsonl"

INCOMPLETE_SUFFIX = f".incomplete{SUFFIX}"
"""The last resort of a process that can write nothing, not even that it could not."""

VERSION = 1
"""Raised only when a field changes its meaning or goes. Readers pass over fields and kinds that they do not know."""
