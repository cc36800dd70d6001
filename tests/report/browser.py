import shutil
from contextlib import contextmanager

from tests.extras import missing, require


@contextmanager
def chromium():
    executable = shutil.which("chromium") or shutil.which("google-chrome") or missing("there is no Chromium")
    with require("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-background-networking"])
