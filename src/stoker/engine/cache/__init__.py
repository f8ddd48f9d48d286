"""The pages and recurrent state of running sequences, and the prefixes that they leave behind."""
