"""The commands that work on files, with no Kafka. Each function returns data."""
