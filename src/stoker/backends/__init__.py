"""What runs a program: on the CPU, on PyTorch's devices, with experts elsewhere, or on several ranks."""
