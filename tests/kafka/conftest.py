import pytest

from tests.kafka.fake_registry import fake_registry


@pytest.fixture
def fake():
    with fake_registry() as registry:
        yield registry
