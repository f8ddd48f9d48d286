"""TypeSafe's System One API for typed decisions, with kev's additions."""
