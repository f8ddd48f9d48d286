"""From generated text to reasoning, an answer and tool calls, as the text arrives."""
