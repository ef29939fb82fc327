"""A Kafka worker that labels query-ad pairs with an LLM and learns from expert labels.

The public surface is the command line, the settings, the topics and the metrics. Modules are internal.
"""
