import os

import pytest

from support.project import Project


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.close()


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")
    if item.get_closest_marker("nonroot") and os.geteuid() == 0:
        pytest.skip("root is not kept out by file modes")
