"""From bytes to a `Table`: one module for each format, and one for each way that files differ."""
