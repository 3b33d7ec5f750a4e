"""The `labkit` command: one module for each of its verbs."""
