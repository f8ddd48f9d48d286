"""One package or module a protocol. Each translates its requests and replies at the edge."""
