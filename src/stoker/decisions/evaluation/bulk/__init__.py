"""A file of requests or of texts, run to a file of answers that survives a kill."""
