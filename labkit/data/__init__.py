"""Prompts to run, and how their replies are scored."""
