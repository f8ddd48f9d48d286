"""GGUF files, translated into Hugging Face's terms."""
