"""One module per lesson: its solutions, its cases and its known wrong answers."""
