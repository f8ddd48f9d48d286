"""Where llama.cpp applies a `.scale` tensor. Elsewhere it loads one and ignores it (measured on b9222)."""

_EVERYWHERE = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe")
_IN_ATTENTION = ("gemma3", "gpt-oss", "granite", "granitemoe", "llama4", "mistral3", "qwen2")


def takes_scale(architecture: str, tensor: str) -> bool:
    in_layers = architecture in _EVERYWHERE and tensor.startswith("blk.")
    return in_layers or (architecture in _IN_ATTENTION and ".attn_" in tensor)
