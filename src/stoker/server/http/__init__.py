"""The parts of HTTP that every protocol is built from: bodies, errors, framing and the socket."""
