"""Opening and building a model, and the jobs that a loaded one runs."""
