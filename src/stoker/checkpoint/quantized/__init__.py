"""Quantised safetensors checkpoints. Each module's codes and scales are joined into one lazy weight."""
