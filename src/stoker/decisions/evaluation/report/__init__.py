"""Evaluations as HTML pages that need no other file."""
