"""`stoker doctor`: what a machine has, and whether a GPU gives right answers, and how fast."""
