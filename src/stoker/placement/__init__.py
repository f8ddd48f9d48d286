"""What lives where, and how much memory it gets."""
