"""Which rules are on: scopes, install(), and the engine that attaches their guards to hooks."""
