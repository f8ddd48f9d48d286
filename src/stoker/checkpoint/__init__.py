"""Reading models: the hub, safetensors, GGUF and tokenizers."""
