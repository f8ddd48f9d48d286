"""Files of decisions, put to a local model or a server: in bulk, to measure it, or to calibrate it."""
