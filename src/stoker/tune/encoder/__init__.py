"""Making a decision model of an encoder: a head for each fixed question, and if asked the encoder's own weights."""
