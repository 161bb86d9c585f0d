"""The machine's own browsers, kept off the network."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright
from selenium import webdriver

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
QUIET += [
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@contextmanager
def firefox():
    """Through Selenium, since Playwright drives only its own build of Firefox."""
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    driver = shutil.which("geckodriver")
    assert program, "this test needs Firefox on the PATH"
    assert driver, "this test needs geckodriver on the PATH"
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("-headless")
    options.set_preference("network.proxy.type", 0)
    options.set_preference("network.dns.forceResolve", "127.0.0.1")
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as browser:
        yield browser
