"""Copies in flight, and the order of work on devices."""
