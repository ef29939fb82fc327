"""Where state is kept. The commands know only `Store`, and `store_for` chooses its implementation."""

from streamer.settings import Settings
from streamer.stores.interface import Store
from streamer.stores.kafka import KafkaStore


def store_for(settings: Settings) -> Store:
    """Connect to the store that the settings name. Raises Stop if it cannot be reached."""
    return KafkaStore(settings)
