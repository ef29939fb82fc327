"""Turns experts' labels into records of the `model-updates` log, and that log into a model."""
