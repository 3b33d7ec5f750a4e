"""The mistakes that have a name. Each rule also says which text the loop must have meant."""
