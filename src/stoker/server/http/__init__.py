"""From a socket to a route and back, whatever the protocol."""
