"""The models that other programs have downloaded. They are read where they lie, and nothing is written there."""
