"""Serves each deployment by its id or alias."""
