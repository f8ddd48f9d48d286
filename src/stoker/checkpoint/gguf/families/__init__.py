"""The rows of `architectures.py` for families that need more than a few lines, and the blocks that rows share."""
