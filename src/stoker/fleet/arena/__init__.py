"""Blind battles between deployments, and the ratings that follow from their votes."""
