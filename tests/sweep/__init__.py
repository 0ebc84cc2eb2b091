"""A seeded boundary sweep over torch's operators, run as `python -m tests.sweep`. See docs/sweep.md."""
