"""What the lessons need besides the engine: deliberate mistakes, checks and small helpers."""
