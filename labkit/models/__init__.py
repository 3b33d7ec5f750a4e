"""A transformers model, and what labkit knows about it."""
