"""What guards are written with: rules, the call object, containment and watchlists."""
