"""`labkit bench`: labkit against transformers, side by side in one process."""
