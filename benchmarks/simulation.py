"""The tests' simulated accelerator, which a machine without a compiler must do without."""

from tests import simdev


def why_no_device():
    """Build the device, or say why that cannot be done."""
    try:
        simdev.build()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None
