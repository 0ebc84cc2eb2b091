"""How a command turns down what it was given."""


class UsageError(Exception):
    """Shown as one line, with exit status 2."""
