"""Clients, topics and transactions. No other package imports confluent_kafka."""
