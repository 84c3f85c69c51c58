"""Open a page in headless Chromium, and record its requests and console messages."""

import shutil
from contextlib import contextmanager
from typing import NamedTuple

import pytest


class PageSession(NamedTuple):
    page: object
    requests: list
    console_messages: list


@contextmanager
def launch_chromium():
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if executable is None:
        pytest.skip("needs chromium on PATH, such as from `apt-get install chromium`")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@contextmanager
def open_page(browser, path, width=1366, scheme="light"):
    """Open `path` offline. `requests` lists every requested URL except the page's own."""
    viewport = {"width": width, "height": 768}
    with browser.new_context(viewport=viewport, color_scheme=scheme, offline=True) as context:
        page, requests, console_messages = context.new_page(), [], []
        page.on(
            "request",
            lambda request: requests.append(request.url) if request.url != path.as_uri() else None,
        )
        page.on("console", lambda message: console_messages.append(message.text))
        page.on("pageerror", lambda error: console_messages.append(str(error)))
        page.goto(path.as_uri())
        yield PageSession(page, requests, console_messages)
