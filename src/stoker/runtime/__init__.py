"""What the Python API, the server and batches share: a loaded model, jobs on it, and their results."""
