"""OpenAI's completions and embeddings."""
