"""Real Chromium, with the system's driver. It downloads nothing, reports nothing, and resolves no name."""

import os
import shutil
import tempfile
import time
from contextlib import contextmanager

from .project import until

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def chromium():
    from selenium import webdriver

    os.environ |= {"SE_AVOID_STATS": "true", "SE_OFFLINE": "true"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        for flag in (*FLAGS, f"--user-data-dir={home}/profile", *["--no-sandbox"] * (os.geteuid() == 0)):
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        service = webdriver.ChromeService(shutil.which("chromedriver"), env={"PATH": os.defpath, "HOME": home})
        with webdriver.Chrome(options, service) as driver:
            yield Browser(driver)


class Browser:
    def __init__(self, driver):
        self.driver = driver
        self.js = driver.execute_script

    def open(self, address, width=1200, scheme="light", height=900):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.driver.get("about:blank")
        self.console_errors()
        self.driver.get(address if isinstance(address, str) else address.as_uri())

    def until(self, condition):
        """Wait for a condition, and meanwhile make the page refresh at once, as on a return to its tab."""

        def check():
            if value := condition():
                return value
            self.js("document.dispatchEvent(new Event('visibilitychange'))")
            time.sleep(0.25)
            return None

        return until(check)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def click(self, selector):
        element = self.find(selector)
        self.js("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click()

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(element => element.textContent)"
        return [" ".join(text.split()) for text in self.js(script, selector)]

    def text(self, selector):
        return " ".join(self.texts(selector))

    def console_errors(self):
        """Return the script errors and content security policy violations since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"]
