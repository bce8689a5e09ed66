"""Tests the HTML report of a failing run in headless Chromium."""

import shutil

import pytest

from tests.broken import all_faults
from tests.commands import FORK, committed, trainconform
from tests.forks import edit_fork, write_fork

FAULTS = [
    "an extra micro-batch on the last rank",
    "mean of means",
    "expand keeps the padding",
    "split bins keep their copy",
]
LAWS = "split.equal,conditioning.expand,gradient.oracle,packing.conserves,ranks.count-guard,schedule"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("needs Chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def test_it_opens_offline_and_reads_everywhere(browser, tmp_path):
    edit_fork(committed(write_fork(tmp_path)), *(edit for name in FAULTS for edit in all_faults()[name].edits))
    done = trainconform("run", *FORK, "--effort=quick", "--since=main", "--select", LAWS, cwd=tmp_path)
    url = shutil.copy(done.folder / "report.html", tmp_path / "alone.html").as_uri()
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.goto(url)

    assert page.inner_text("h1") == "✗ non-conformant"
    assert page.locator("h2").all_inner_texts() == ["Findings", "Changes", "Not covered", "Laws", "What ran"]
    steps = {step.split()[0]: step for step in page.locator(".path li").all_inner_texts()}
    assert len(steps) == 15 and "broken" in steps["gradient"] and "not covered" in steps["prompts"]
    assert page.evaluate("document.querySelector('section.failed dd').getBoundingClientRect().bottom < innerHeight")
    pictures = " ".join(svg.get_attribute("aria-label") for svg in page.locator("section.failed svg").all())
    assert all(word in pictures for word in ("as packed", "mask", "weight", "tolerance", "collectives"))
    links = page.locator("a").all()
    assert len(links) > 15
    for link in links:
        link.click()
        assert page.locator(":target").count() == 1

    def brightness():
        return page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")

    page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    page.emulate_media(media="print")
    assert brightness() == 255
    page.emulate_media(media="screen")
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert (requests, complaints) == ([url], [])
