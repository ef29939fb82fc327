"""Prompts, the reading of replies, back ends, retries and budgets."""
