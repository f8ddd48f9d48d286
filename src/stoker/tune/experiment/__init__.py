"""`stoker experiment`: from candidate bases to a tuned, calibrated and checked model, as one file plans it."""
