import pytest

from support.queueing import Night


@pytest.fixture
def night(project):
    project.env["SUPERVISOR_DASHBOARD"] = "false"
    night = Night(project)
    yield night
    night.close()
