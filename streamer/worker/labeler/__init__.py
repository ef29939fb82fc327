"""The role that turns events into decisions."""
