"""Commands that check, measure, convert or feed a model."""
