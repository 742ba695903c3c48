import pytest

from support.queueing import Night


@pytest.fixture
def night(project):
    night = Night(project)
    yield night
    night.close()
