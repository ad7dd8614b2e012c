"""The viewer's page, in Chromium."""

import itertools
import re

import numpy as np
import pytest
import shapely
from playwright.sync_api import expect

import slidemaps
from tests.support.slides import make_feature, write_geojson
from tests.support.viewer import (
    BENIGN,
    CANCER,
    FALSE_POSITIVE_POINT,
    SPECIAL_CHARACTER_NAME,
    build_url,
    click_at,
    click_button,
    render_slide_screenshot,
    to_screen_point,
    wait_until_idle,
)

MARKER_PX = (2304, 1536, 2496, 1728)  # the one dark tile of the slide with the odd name


def get_bounding_box(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def select_slide(page, name):
    page.locator("#slides").get_by_role("button", name=name).click()


def block_request(page, pattern):
    """Block the first request that matches `pattern`, and return a function that releases it."""
    blocked = []
    page.route(re.compile(pattern), lambda route: blocked.append(route), times=1)

    def release_request():
        blocked.pop().continue_()
        page.evaluate("() => fetch('api/slides').then(() => new Promise(requestAnimationFrame))")

    return release_request


def test_layers_tiles_and_scale_bar_align_with_slide(open_page, viewer, out):
    page = open_page(build_url(viewer, SPECIAL_CHARACTER_NAME, layer="none"))
    for is_zoomed in (False, True):
        if is_zoomed:
            click_button(page, "Next place")
            click_button(page, "Slide")
        slide_pixels = render_slide_screenshot(page)
        marker = get_bounding_box(
            (slide_pixels[..., 1] < 110) & (slide_pixels[..., 2] > slide_pixels[..., 1] + 40)
        )
        assert marker == pytest.approx(
            [*to_screen_point(page, *MARKER_PX[:2]), *to_screen_point(page, *MARKER_PX[2:])], abs=2
        )
        bar = page.locator("#left .scale .bar")
        um_per_px = int(bar.inner_text().removesuffix(" µm")) / bar.bounding_box()["width"]
        assert (marker[2] - marker[0]) * um_per_px == pytest.approx(96, rel=0.05)
        magnification = float(page.locator("#left .scale b").inner_text().removesuffix("×"))
        assert magnification == pytest.approx(10 / um_per_px, rel=0.05)
        click_button(page, "Labels")
        marker_corner = to_screen_point(page, *MARKER_PX[:2])
        red, green, blue = np.moveaxis(render_slide_screenshot(page), 2, 0)
        outline = get_bounding_box((red > green + 70) & (blue < 70))
        assert outline[:2] == pytest.approx(marker_corner, abs=3)
        assert outline[2] - outline[0] == pytest.approx(marker[2] - marker[0], abs=3)
    tiles = slidemaps.open_results(out)[SPECIAL_CHARACTER_NAME].tiles.set_index(["x", "y"])
    for point, tile in (((2490, 1722), (2304, 1536)), ((2298, 1530), (2112, 1344))):
        click_at(page, *point)
        for text in ("{}, {}".format(*tile), tiles.label[tile], f"{tiles.p_malignant[tile]:.2f}"):
            expect(page.locator("#tile")).to_contain_text(text)
    click_button(page, "Close")
    expect(page.locator("#tile")).to_be_hidden()
    screenshots = set()
    for layer in ("Attribution", "Probability", "Grad-CAM", "Attention Rollout", "sIoU"):
        click_button(page, layer)
        expect(page.locator("#left .legend b")).to_contain_text(layer)
        screenshots.add(render_slide_screenshot(page).tobytes())
    assert len(screenshots) == 5


def test_regions_are_numbered_on_attribution_layer(open_page, viewer, out):
    page = open_page(build_url(viewer, CANCER, layer="attribution"))
    expect(page.locator("meta[name=color-scheme]")).to_have_attribute("content", "only light")
    expect(page.locator("#left .legend")).to_contain_text("+6 log-odds")
    numbers = page.locator(".region-number")
    expect(numbers).to_have_text(["1", "2"])
    regions = slidemaps.open_results(out)[CANCER].malignant_regions
    for number, region in zip(numbers.all(), regions, strict=True):
        box, center = number.bounding_box(), region.polygon.centroid.coords[0]
        corner = box["x"], box["y"] + box["height"]
        assert corner == pytest.approx(to_screen_point(page, *center), abs=2)
    click_button(page, "Slide")
    expect(numbers).to_have_count(0)


@pytest.mark.parametrize("scale", [1, 1.25])
def test_fractional_zoom_has_no_tile_seams(open_page, viewer, scale):
    page = open_page(
        build_url(viewer, SPECIAL_CHARACTER_NAME, at="1200,1000,13.3"), device_scale_factor=scale
    )
    expect(page.locator("#left .scale b")).to_have_text("13×")
    left, top = (round(scale * coordinate) for coordinate in to_screen_point(page, 900, 700))
    green = render_slide_screenshot(page)[top : top + 400, left : left + 400, 1]
    assert max(np.ptp(green.mean(axis=0)), np.ptp(green.mean(axis=1))) < 3


def test_url_reload_and_history_restore_view(open_page, viewer):
    page = open_page(viewer.url)
    names = page.locator("#slides button").evaluate_all("all => all.map((each) => each.value)")
    assert names == [SPECIAL_CHARACTER_NAME, CANCER, BENIGN, "notes.svs"]
    expect(page.locator("#name")).to_have_text(SPECIAL_CHARACTER_NAME)
    select_slide(page, CANCER)
    wait_until_idle(page)
    click_button(page, "20×")
    click_button(page, "Probability")
    page.locator("#threshold").fill("0.6")
    click_at(page, 500, 400)
    page.wait_for_url(re.compile("tile=.*threshold=0.6"))
    page_url, position = page.url, to_screen_point(page, 0, 0)

    def assert_view_restored():
        expect(page.locator("#name")).to_have_text(CANCER)
        expect(page.locator("#tile")).to_contain_text("480, 384")
        expect(page.locator("#left .legend")).to_contain_text("Probability")
        expect(page.locator("#threshold-tag")).to_contain_text("0.6")
        wait_until_idle(page)
        assert to_screen_point(page, 0, 0) == pytest.approx(position, abs=3)

    page.reload()
    assert_view_restored()
    select_slide(page, "notes.svs")
    expect(page.locator("#placeholder")).to_contain_text("is not a slide")
    page.go_back()
    assert_view_restored()
    page.goto(build_url(viewer, "gone.svs"))  # pasted into the open tab
    expect(page.locator("#placeholder")).to_contain_text("no slide gone.svs")
    expect(page.locator("#left")).to_be_hidden()
    page.goto(page_url)
    assert_view_restored()


def test_disconnect_is_reported_and_expired_link_redirects(open_page, out):
    with slidemaps.view(out) as first:
        page = open_page(build_url(first, CANCER, layer="probability"))
        page.context.set_offline(True)
        click_button(page, "40×")
        expect(page.locator("#messages")).to_contain_text("connection to it is lost")
        expect(page.locator("#left .failed").first).to_be_visible()
        page.context.set_offline(False)
        expect(page.locator("#messages p, #left .failed")).to_have_count(0)
        wait_until_idle(page)
        click_button(page, "Benign")
    page.locator("#left .map").click()
    expect(page.locator("#messages")).to_contain_text("was not saved: the viewer has stopped")
    with slidemaps.view(out, port=first.port) as second:
        expect(page.locator("#messages")).to_contain_text("started again")
        page.reload()
        page.get_by_label("The viewer's address").fill(second.url)
        page.keyboard.press("Enter")
        expect(page.locator("#left .legend")).to_contain_text("Probability")
        page.goto(build_url(first, BENIGN))  # the new address is known by now
        expect(page.locator("#name")).to_have_text(BENIGN)


def test_page_refreshes_after_export_and_roi_run(open_page, viewer, out, run, cohort, tmp_path):
    page = open_page(build_url(viewer, CANCER, at="400,300,8"))
    position = to_screen_point(page, 400, 300)
    slidemaps.export(out, threshold=1)
    expect(page.locator("#areas")).to_contain_text("None of")
    expect(page.locator("#left .legend")).to_contain_text("probability of 1.")
    expect(page.locator("#slides [aria-pressed=true]")).to_contain_text("called benign")
    wait_until_idle(page)
    assert to_screen_point(page, 400, 300) == pytest.approx(position, abs=20)

    stroma = write_geojson(
        tmp_path / "stroma.geojson", make_feature(shapely.box(96, 480, 288, 672))
    )
    run(cohort / "in" / CANCER, out, roi=stroma, overwrite=True)
    expect(page.locator("#notices")).to_contain_text("Only a region was scored. 0.41 mm²")
    expect(page.locator("#left .legend")).to_contain_text("Scored region")
    expect(page.locator("#slides [aria-pressed=true]")).to_contain_text("region only")
    expect(page.locator("#cohort-notices")).to_contain_text("different models")


@pytest.mark.parametrize("slow", ["slide", "map", "tile"])
def test_late_response_is_ignored_after_slide_change(open_page, viewer, slow):
    page = open_page(viewer.url)
    release = block_request(page, rf"api/{slow}\?.*slide=case\+2")
    with page.expect_request(re.compile(rf"api/{slow}\?.*slide=case\+2")):
        page.goto(build_url(viewer, CANCER, tile="300,200"))
    select_slide(page, BENIGN)
    wait_until_idle(page)
    release()
    expect(page.locator("#name")).to_have_text(BENIGN)
    expect(page.locator("#regions li")).to_have_count(1)
    expect(page.locator("#tile")).to_be_hidden()


def test_keyboard_overview_and_annotation_controls(open_page, viewer):
    page = open_page(build_url(viewer, CANCER, at="300,200,20"))
    for key in ("s", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#tile")).to_contain_text("288, 192")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#tile")).to_contain_text("192, 192")
    page.keyboard.press("Escape")
    expect(page.locator("#tile")).to_be_hidden()
    for key, progress in (("n", "1 of 2"), ("n", "2 of 2"), ("p", "1 of 2")):
        page.keyboard.press(key)
        expect(page.locator("#tour-note")).to_contain_text(progress)
    page.locator(".overview").click()
    page.wait_for_url(re.compile(r"at=4[78]\d,3[78]\d,"))
    click_button(page, "Whole slide")
    page.wait_for_url(lambda url: "at=" not in url)
    expect(page.locator("#left path.outline")).to_have_count(1)
    page.get_by_label("Outlines").uncheck()
    expect(page.locator("#left path.outline")).to_have_count(0)
    page.keyboard.press("]")
    expect(page.locator("#name")).to_have_text(BENIGN)


@pytest.mark.parametrize("width", [390, 768])
def test_narrow_viewport_has_no_overflow_or_covered_legend(open_page, viewer, width):
    tile = "{},{}".format(*FALSE_POSITIVE_POINT)
    page = open_page(build_url(viewer, CANCER, layer="both", tile=tile), width, 900, has_touch=True)
    expect(page.locator("#tile")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    def get_boxes(selector):
        bounds = (element.bounding_box() for element in page.locator(selector).all())
        return [
            shapely.box(b["x"], b["y"], b["x"] + b["width"], b["y"] + b["height"]) for b in bounds
        ]

    legends, controls = (
        get_boxes(".legend"),
        get_boxes(".leaflet-control, #tile, #brushes, #toolbar"),
    )
    assert len(legends) == 2 and all(
        box.bounds[3] - box.bounds[1] > 200 for box in get_boxes(".map")
    )
    assert all(a.intersection(b).area < 1 for a, b in itertools.product(legends, controls))
    click_button(page, "Zoom in")
    assert len(set(page.locator(".scale").all_inner_texts())) == 1  # the panes move together
    page.get_by_role("button", name="Slides", exact=True).tap()
    select_slide(page, BENIGN)
    expect(page.locator("#cohort")).to_be_hidden()
    wait_until_idle(page)
    click_button(page, "Benign")
    page.locator("#left .map").scroll_into_view_if_needed()
    page.touchscreen.tap(*to_screen_point(page, *FALSE_POSITIVE_POINT))
    expect(page.locator("#left path.mark")).to_have_count(1)
