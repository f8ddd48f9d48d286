"""A model's vision tower: what is known of it at the start, and loading it when the first image comes."""
