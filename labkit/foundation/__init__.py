"""The adapter to transformers. It turns a call of `generate` into the textbook's parts, and a model into passes."""
