"""`run.replay()`: a player for a run's passes. Python hands the trace over, and the scripts here draw it."""
