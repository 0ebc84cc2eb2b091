"""Memory that is resized, freed, borrowed, exported or mapped."""
