"""A small model that learns from the LLM's answers, and the rules for when it may answer in the LLM's place."""
