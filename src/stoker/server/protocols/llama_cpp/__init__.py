"""llama-server's own routes for text, which editors use."""
