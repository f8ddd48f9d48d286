"""An inference engine and server for open language models."""
