import pytest

from celery_reliable import testing


@pytest.fixture(autouse=True)
def no_broker():
    with testing.no_broker():
        yield
