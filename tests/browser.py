"""Opens a report in Chromium, and fails on any console error or request."""

import shutil
from contextlib import contextmanager

from needs import go_without
from playwright.sync_api import sync_playwright

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        go_without("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@contextmanager
def opened(browser, path, **options):
    page = browser.new_page(**{"viewport": {"width": 1100, "height": 800}} | options)
    faults, requests = [], []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    next_frame(page)
    yield page
    page.close()
    assert faults == []
    assert requests == [path.as_uri()]


def next_frame(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")


def point_at(page, section, across, up):
    """Moves to a share of a chart's plot, from its lower left corner. Returns the tooltip."""
    canvas = page.locator(f"#{section} canvas").first
    canvas.scroll_into_view_if_needed()
    next_frame(page)
    box = canvas.bounding_box()
    left, bottom = box["x"] + 65, box["y"] + box["height"] - 24
    page.mouse.move(left + across * (box["width"] - 68), bottom - up * (box["height"] - 32))
    return page.locator("#tip:visible div").all_text_contents()
