"""Debian's Chromium without a window, for the dashboard's tests and its picture."""

import os
import shutil
from typing import Any

from selenium.webdriver.chrome.options import Options
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.chrome.webdriver import WebDriver


def is_installed() -> bool:
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


class Browser(WebDriver):
    def __init__(self) -> None:
        if not is_installed():  # or Selenium would download a browser
            raise SystemExit("This needs a browser: apt-get install chromium chromium-driver")
        options = Options()
        options.binary_location = str(shutil.which("chromium"))
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        flags = ["headless", "disable-gpu", "disable-dev-shm-usage", "hide-scrollbars", "no-proxy-server"]
        flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]  # it can reach nothing else
        for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):  # the sandbox refuses root
            options.add_argument(f"--{flag}")
        super().__init__(options, Service(shutil.which("chromedriver")))

    def screen(self, width: int, height: int, *, phone: bool = False, scheme: str = "light") -> None:
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": phone}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": phone})
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def value(self, expression: str) -> Any:
        return self.execute_script(f"return {expression}")

    def text(self, selector: str = "body") -> str:
        return " ".join(self.value(f"document.querySelector({selector!r})?.innerText ?? ''").split())
