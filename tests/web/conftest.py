import pytest

from support.browser import chromium
from support.needs import need_programs


@pytest.fixture(scope="session")
def shared_browser():
    need_programs("chromium", "chromedriver")
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(shared_browser):
    yield shared_browser
    shared_browser.driver.get("about:blank")  # Or else a live page would keep its daemon busy during later tests.
