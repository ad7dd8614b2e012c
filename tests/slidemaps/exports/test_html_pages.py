"""The index and the report in Chromium: on a desktop, a tablet, a phone and A4."""

import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

import slidemaps
from slidemaps.exports.cohort_index import write_index
from tests.support import cohort
from tests.support.browser import CHROMIUM, launch_chromium

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]

A4_TEXT_PX = {"width": 688, "height": 1009}  # within the margins
PAGES = ["index.html", "Case 1.svs/report.html", "region.svs/report.html"]
MIN_FONT_SIZE_JS = """() => Math.min(...[...document.body.querySelectorAll("*")]
    .filter((e) => e.checkVisibility() && [...e.childNodes].some((n) => n.data?.trim()))
    .map((e) => parseFloat(getComputedStyle(e).fontSize) * (e.getScreenCTM?.().a ?? 1)))"""
FIND_OVERFLOW_JS = """() => [...document.querySelectorAll("html, th, td, dd, figure, .figures")]
    .filter((e) => e.scrollWidth > e.clientWidth + 1).map((e) => e.outerHTML.slice(0, 99))"""


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as instance:
        yield instance


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))
    page.on(
        "request", lambda request: request.is_navigation_request() or errors.append(request.url)
    )
    yield page
    page.close()
    assert not errors


def get_slide_names(page):
    return page.locator("tbody th").all_text_contents()


def test_index_lists_problems_first_then_natural_order(page, cohort_output):
    page.goto((cohort_output / "index.html").as_uri())
    expect(page.locator(".headline")).to_have_text("5 done, 1 failed, 1 partial")
    assert get_slide_names(page) == [
        "unopenable.svs", "partial.svs", "Case 1.svs", "region.svs", "Case 2.svs", "Case 10.svs",
        cohort.SPECIAL_CHARACTER_NAME,
    ]  # fmt: skip
    assert page.locator(".mark").all_text_contents() == ["partial", "region only"]
    page.get_by_role("button", name="Slide", exact=True).click()
    assert get_slide_names(page)[:3] == ["Case 1.svs", "Case 2.svs", "Case 10.svs"]


def test_report_links_to_index_and_is_self_contained(page, cohort_output, tmp_path):
    page.goto((cohort_output / "index.html").as_uri())
    page.get_by_role("searchbox").fill("WARD")
    page.get_by_role("link", name=cohort.SPECIAL_CHARACTER_NAME).click()
    expect(page.locator("h1")).to_have_text(cohort.SPECIAL_CHARACTER_NAME)
    page.go_back()
    expect(page.locator("tbody th")).to_have_text([cohort.SPECIAL_CHARACTER_NAME])
    page.go_forward()
    page.get_by_role("link", name="All slides").click()
    expect(page.locator("h1")).to_have_text("Slides")
    page.goto(shutil.copy(cohort_output / PAGES[1], tmp_path / "mailed.html").as_uri())
    widths = page.evaluate("() => [...document.images].map((image) => image.naturalWidth)")
    assert len(widths) > 12 and all(widths)
    expect(page.locator("svg")).to_contain_text("chance")


def test_report_states_rule_and_shows_attribution_first(page, cohort_output):
    page.goto((cohort_output / PAGES[1]).as_uri())
    expect(page.locator(".verdict")).to_contain_text("of 0.5. There is no minimum region size")
    expect(page.locator(".panel h3")).to_have_text([
        "Labels", "The most suspicious spot, close up", "Attribution", "Attribution, close up",
        "Slide", "Probability", "Grad-CAM", "Attention Rollout",
    ])  # fmt: skip
    for index, text in (
        (0, "Called benign, unsure"),
        (0, "regions called malignant are numbered"),
        (1, "highest mean probability"),
        (2, "+6 log-odds"),
        (7, "only in tissue called “malignant”"),
    ):
        expect(page.locator(".panel figcaption").nth(index)).to_contain_text(text)
    for title in ("Do the two models' attributions agree?", "Do Grad-CAM and Attention Rollout"):
        expect(page.locator("section", has_text=title)).to_contain_text("by chance alone")


@pytest.mark.parametrize("name", PAGES[:2])
def test_pages_declare_light_color_scheme(page, cohort_output, name):
    page.emulate_media(color_scheme="dark")
    page.goto((cohort_output / name).as_uri())
    expect(page.locator("meta[name=color-scheme]")).to_have_attribute("content", "only light")
    expect(page.locator("html")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_index_sorts_filters_and_flags_1000_slides(page, cohort_output, tmp_path):
    results = slidemaps.open_results(cohort_output)
    summary, outcomes = results["Case 10.svs"].finished_summary, {}
    for number in range(1, 1000):
        slide_summary = outcomes[f"Case {number}"] = summary.model_copy(deep=True)
        slide_summary.regions.largest_malignant_mm2 = number * 37 % 1000 / 10
        slide_summary.slide_call = "benign" if number % 10 else "malignant"
        slide_summary.provenance.slide.fingerprint = str(number)
    outcomes["Case 500"].threshold = 0.7
    models = outcomes["Case 600"].provenance.models
    models[0] = models[0].model_copy(update={"name": "taught"})
    outcomes["Case 1000"] = results["unopenable.svs"].outcome
    write_index(tmp_path / "index.html", outcomes)
    assert (tmp_path / "index.html").stat().st_size < 1_000_000
    page.goto((tmp_path / "index.html").as_uri())
    assert get_slide_names(page)[:5] == ["Case 1000", "Case 500", "Case 600", "Case 1", "Case 2"]
    expect(page.locator(".mark")).to_have_text(["threshold 0.7", re.compile("model taught")])
    expect(page.locator("body > .note").first).to_contain_text(
        re.compile(r"otherwise.*of 0\.5", re.S)
    )

    heading = page.locator("thead button", has_text="Largest region")
    for first in ("Case 27", "Case 973"):  # 99.9 and 0.1 mm²
        heading.click()
        slide_names = get_slide_names(page)
        assert (slide_names[0], slide_names[-1]) == (first, "Case 1000")
    page.get_by_label("Show").select_option("malignant")
    expect(page.locator("output")).to_have_text("99 of 1000 slides")
    page.get_by_label("Find").fill("case 73")
    page.reload()
    assert get_slide_names(page) == ["Case 730"]


@pytest.mark.parametrize("width_px", [390, 768, 1280])
def test_pages_fit_viewport_with_legible_text(page, cohort_output, width_px):
    page.set_viewport_size({"width": width_px, "height": 800})
    for name in (*PAGES, f"{cohort.SPECIAL_CHARACTER_NAME}/report.html"):
        page.goto((cohort_output / name).as_uri())
        assert not page.evaluate(FIND_OVERFLOW_JS) and page.evaluate(MIN_FONT_SIZE_JS) >= 12, name
    for sample in page.locator(".legend img").all():
        assert sample.bounding_box()["height"] >= 14
    page.goto((cohort_output / "index.html").as_uri())
    page.get_by_label("Order").select_option(label="Called malignant, mm²: highest first")
    assert get_slide_names(page)[0] == "Case 1.svs"


def test_a4_print_is_legible_and_keeps_figures_unbroken(page, cohort_output):
    page.emulate_media(media="print")
    page.set_viewport_size(A4_TEXT_PX)
    for name in PAGES:
        page.goto((cohort_output / name).as_uri())
        assert (
            not page.evaluate(FIND_OVERFLOW_JS) and page.evaluate(MIN_FONT_SIZE_JS) * 0.75 >= 7.5
        ), name
        sizes_pt = re.findall(
            rb"/MediaBox \[0 0 (\d+)\S* (\d+)", page.pdf(prefer_css_page_size=True)
        )
        assert 1 <= len(sizes_pt) <= 5 and np.allclose(np.array(sizes_pt, int), (595, 842), atol=1)
    assert page.locator(".trust").first.bounding_box()["y"] < A4_TEXT_PX["height"] / 2
    # CSS columns break like pages, and each fragment of a split box has its own rectangle.
    page.add_style_tag(
        content="body { width: 688px; height: 600px; columns: 688px; column-fill: auto }"
    )
    boxes = page.locator("figure").evaluate_all(
        "(all) => all.map((e) => [...e.getClientRects()].map((r) => r.x))"
    )
    assert {len(fragments) for fragments in boxes} == {1} and max(boxes)[0] > 2 * A4_TEXT_PX[
        "width"
    ]
