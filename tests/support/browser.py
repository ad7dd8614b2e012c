"""Launch the system's Chromium with Playwright."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

# The headless shell opens a page with about half the CPU time of the full browser.
CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")
_NO_NETWORK_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@contextlib.contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_NO_NETWORK_ARGUMENTS)
        yield browser
        browser.close()
