"""Opens pages in Chromium, as a laptop and a phone show them."""

import os
from pathlib import Path

SCREENS = {"laptop": (1_280, 720, "light"), "phone": (390, 700, "dark")}


def new_page(browser, screen):
    width, height, scheme = SCREENS[screen]
    return browser.new_page(viewport={"width": width, "height": height}, color_scheme=scheme)


def check_fits(page, name):
    """With SCREENSHOTS naming a folder, it also saves what the page looks like there."""
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}-{page.viewport_size['width']}.png", full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def pages_of(browser, url):
    for screen in SCREENS:
        page = new_page(browser, screen)
        page.goto(url)
        check_fits(page, url.rpartition("/")[2])
        yield page
        page.close()
