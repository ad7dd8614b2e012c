import contextlib
import shutil

import pytest
from playwright.sync_api import expect

import slidemaps
from tests.support import slides
from tests.support.browser import CHROMIUM, launch_chromium
from tests.support.slides import (
    PINK,
    PURPLE,
    make_background,
    make_feature,
    paint_box,
    write_geojson,
)
from tests.support.viewer import (
    FALSE_POSITIVE_BOX,
    MAUVE,
    SPECIAL_CHARACTER_NAME,
    TUMOR,
    TUMOR_BOX,
    ViewerClient,
    wait_until_idle,
)


@pytest.fixture(scope="session")
def cohort(run, finetunable_models, tmp_path_factory):
    """Cases 2 and 10 have a false positive. Case 2 also has a tumor and its annotation."""
    directory = tmp_path_factory.mktemp("viewed")
    large = paint_box(
        paint_box(make_background(3001, 2203), (192, 192, 2880, 2112)),
        (2304, 1536, 2496, 1728),
        PURPLE,
    )
    slides.write_svs_slide(directory / "in" / SPECIAL_CHARACTER_NAME, large, mpp=0.5)
    slides.write_svs_slide(
        directory / "in/case 2.svs", paint_box(slides.make_section(), FALSE_POSITIVE_BOX, MAUVE)
    )
    healthy = paint_box(slides.make_section(), TUMOR_BOX, PINK)
    slides.write_svs_slide(
        directory / "in/case 10.svs", paint_box(healthy, FALSE_POSITIVE_BOX, MAUVE)
    )
    write_geojson(directory / "in/case 2.geojson", make_feature(TUMOR, "Tumor"))
    (directory / "in/notes.svs").write_text("notes")
    run(directory / "in", directory / "out", model=finetunable_models)
    return directory


@pytest.fixture
def out(cohort, tmp_path):
    return shutil.copytree(cohort / "out", tmp_path / "out")


@pytest.fixture
def viewer(out):
    with slidemaps.view(out) as server:
        yield server


@pytest.fixture
def client(viewer):
    return ViewerClient(viewer)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium")
    expect.set_options(timeout=30_000)  # the page polls, and the machine may be busy
    with launch_chromium() as instance:
        yield instance


@pytest.fixture
def open_page(browser):
    """Open pages, and fail on a script error, a CSP violation or a non-loopback request."""
    errors = []

    def create_page(url, width=1400, height=900, **options):
        size = {"width": width, "height": height}
        page = browser.new_page(viewport=size, reduced_motion="reduce", **options)
        pages.callback(page.close)
        page.on("pageerror", errors.append)
        page.on(
            "console",
            lambda message: "Failed to load" in message.text or errors.append(message.text),
        )
        page.on(
            "request",
            lambda request: (
                request.url.startswith("http://127.0.0.1:") or errors.append(request.url)
            ),
        )
        page.goto(url)
        wait_until_idle(page)
        return page

    with contextlib.ExitStack() as pages:
        yield create_page
    assert not errors
