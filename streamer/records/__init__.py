"""Events, expert labels and decisions."""
