"""The races and studies of `labkit bench`."""
