"""Which demonstrations go into a prompt."""
