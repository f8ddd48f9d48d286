"""What Responses and Messages share: one reply, told as a sequence of blocks."""
