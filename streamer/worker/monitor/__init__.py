"""Metrics, health, and the reports that `streamer status` reads."""
