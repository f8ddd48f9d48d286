"""The GPU back end. Each kernel is written in Triton, and has a reference in plain PyTorch."""
