import pytest

from support.browser import chromium
from support.needs import need_programs


@pytest.fixture(scope="session")
def browser():
    need_programs("chromium", "chromedriver")
    with chromium() as browser:
        yield browser
