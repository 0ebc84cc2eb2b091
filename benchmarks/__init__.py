"""Measurements and the demo. Run each from the checkout, as in `python -m benchmarks.overhead`."""
