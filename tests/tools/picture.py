"""The picture of a report in the manual."""

import shutil

from playwright.sync_api import sync_playwright

from transformer_spec import check

if __name__ == "__main__":
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 900, "height": 600})
        page.set_content(check("examples/blind_to_order.py:Model").html())
        page.screenshot(path="docs/report.png", full_page=True)
