"""One forward pass. Only this folder calls the transformers model."""
