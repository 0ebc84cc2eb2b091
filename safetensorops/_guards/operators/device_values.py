"""The strict twin of the rules that read values. Its checks are declared with those rules, through `scanning`."""

from safetensorops._checking.scanning import DEVICE_VALUES

__all__ = ["DEVICE_VALUES"]
