"""Guards for what a process inherits from its parent."""
