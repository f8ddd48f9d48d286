"""The operations that models are written against, the program that they record, and the passes over it."""
