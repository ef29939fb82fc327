"""The role that turns expert labels into records of the model's log."""
