"""From a machine and its models to a plan: what lives where, and how much memory it gets."""
