"""Two measuring tools: what a machine can do at best, and what a piece of work asks of it."""
