"""Images of a model's predictions."""
