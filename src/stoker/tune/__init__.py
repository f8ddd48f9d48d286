"""Tuning a LoRA adapter on labelled decisions or on chats, and folding it into its base."""
