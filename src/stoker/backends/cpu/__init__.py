"""The CPU back end: C++ kernels that replay a whole program in one call."""
