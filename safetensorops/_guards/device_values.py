"""The strict twin of the rules that read values. Its checks are declared with those rules, through `_values`."""

from safetensorops._values import DEVICE_VALUES

__all__ = ["DEVICE_VALUES"]
