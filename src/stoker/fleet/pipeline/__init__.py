"""The stages of a release, and the durable workflows that run them."""
