"""The HTML report in headless Chromium. Run by `nox -s page`; `-- --basetemp DIR` keeps the screenshots in DIR."""

import shutil

import pytest
from page.samples import conforming, deviating, hostile, unchecked
from playwright.sync_api import expect, sync_playwright

from transformer_spec.reports.data import failure
from transformer_spec.reports.page import whole


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page offline, and fails the test if it asks for anything else or logs an error."""
    requests, messages, file = [], [], tmp_path / "report.html"

    def show(html, **options):
        file.write_text(html, encoding="utf-8")
        page = browser.new_page(offline=True, **options)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.goto(file.as_uri())
        page.screenshot(path=tmp_path / "report.png", full_page=True)
        return page

    yield show
    assert (requests, messages) == ([file.as_uri()], [])


def test_a_fault_shows_its_cause_reading_and_heat_maps(show):
    page = show(deviating().html())
    expect(page.locator("h1")).to_have_text("Attention deviates from torch.nn.MultiheadAttention")
    for text in (
        "the model width",
        "Divide by the root",
        "layers.5.attention",
        "batch first; 8 heads",
    ):
        expect(page.get_by_text(text)).to_be_visible()
    drawn = page.locator("img").evaluate_all("all => all.map(img => [img.alt, img.naturalHeight, img.naturalWidth])")
    assert drawn == [["Expected", 7, 48], ["Actual", 7, 48], ["Difference", 7, 48]]


def test_each_column_of_a_wide_heat_map_gets_whole_pixels(show):
    report = deviating()
    report.findings[0].picture = tuple(each.repeat(1, 10) for each in report.findings[0].picture)
    assert show(report.html()).locator("img").first.bounding_box()["width"] == 480


def test_clauses_that_did_not_run_open_with_their_reason(show):
    page = show(conforming().html())
    expect(page.locator("summary")).to_have_text(["1 passed", "1 not run"])
    expect(page.get_by_text("it needs a sinusoidal table")).to_be_hidden()
    page.get_by_text("1 not run").click()
    expect(page.get_by_text("it needs a sinusoidal table")).to_be_visible()


def test_a_users_names_stay_text(show):
    page = show(hostile().html())
    expect(page.locator("h1")).to_contain_text("<script>document.title='run'</script>")
    assert page.locator("script, img").count() == 0


@pytest.mark.parametrize("report", [deviating(), hostile()], ids=["usual", "long names"])
def test_it_fits_a_dark_phone(show, report):
    page = show(report.html(), viewport={"width": 360, "height": 700}, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_many_reports_have_an_index(show):
    reports = [*(each.to_dict() for each in (conforming(), deviating(), unchecked())), failure("X", "It exited.")]
    page = show(whole([report | {"target": f"作业 {i}.py:Net"} for i, report in enumerate(reports)]))
    expect(page.locator("section").first.locator(".badge")).to_have_text(["conforms", "deviates", *["unchecked"] * 2])
    page.get_by_role("link", name="作业 3.py:Net").click()
    expect(page.locator(":target pre")).to_have_text("It exited.")


def test_the_fragment_leaves_a_notebook_unstyled(show):
    page = show(f"<!doctype html><table><tr><th id='theirs'>x</table>{deviating()._repr_html_()}")
    expect(page.locator("#theirs")).to_have_css("font-weight", "700")
    expect(page.locator(".transformer-spec th").first).to_have_css("font-weight", "400")
