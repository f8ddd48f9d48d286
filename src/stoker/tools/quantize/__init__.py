"""Writing a model as a quantised GGUF file."""
