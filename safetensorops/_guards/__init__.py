"""Guards, grouped by what they protect. They declare and judge; they do not patch, or choose a policy."""
