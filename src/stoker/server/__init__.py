"""The HTTP server: one package or module for each protocol."""
