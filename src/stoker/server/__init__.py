"""The HTTP server: its models, its transport and its protocols."""
