"""Drive the viewer's server with HTTP requests, and its page with Playwright."""

import http.client
import io
import json
from urllib.parse import urlencode, urlsplit

import numpy as np
import shapely
from PIL import Image

# The slides of tests/slidemaps/viewer/conftest.py, and their regions.
SPECIAL_CHARACTER_NAME, CANCER, BENIGN = "<b>x #1&.svs", "case 2.svs", "case 10.svs"
MAUVE = (150, 103, 165)
FALSE_POSITIVE_BOX, TUMOR_BOX, FALSE_POSITIVE_POINT = (
    (576, 384, 768, 576),
    (288, 192, 480, 384),
    (620, 430),
)
TUMOR = shapely.box(*TUMOR_BOX)

_IS_IDLE_JS = """() => {
    const pieces = [...document.querySelectorAll(".leaflet-tile")];
    return pieces.length && pieces.every((piece) => piece.matches(".leaflet-tile-loaded"))
        && !document.querySelector("#call[hidden], #stage[aria-busy=true], .arriving")
        && document.querySelector("#saving").textContent !== "Saving…";
}"""
_TO_SCREEN_JS = """async ([x, y]) => {
    const [pane] = (await import("./stage/stage.js")).panes;
    const corner = pane.map.getContainer().getBoundingClientRect();
    const point = pane.map.latLngToContainerPoint(pane.toMap(x, y));
    return [corner.x + point.x, corner.y + point.y];
}"""
_OVERLAY_SELECTOR = ".leaflet-control, .leaflet-overlay-pane, .region-number, #tile, #messages"


class ViewerClient:
    def __init__(self, viewer):
        self.port, self.root = viewer.port, urlsplit(viewer.url).path
        self.same_origin_headers = {"Origin": f"http://127.0.0.1:{self.port}"}

    def request(self, path, body=None, headers=()):
        """Return the status and the body, parsed if it is JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        headers = {"Content-Type": "application/json"} | dict(headers)
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body), headers)
        with connection.getresponse() as response:
            content, is_json = response.read(), "json" in response.headers["Content-Type"]
        connection.close()
        return response.status, json.loads(content) if is_json else content

    def try_get(self, path, /, **fields):
        return self.request(f"{self.root}api/{path}?{urlencode(fields)}")

    def try_post(self, path, /, **fields):
        return self.request(f"{self.root}api/{path}", fields, self.same_origin_headers)

    def get(self, path, /, **fields):
        status, content = self.try_get(path, **fields)
        assert status == 200, content
        return content

    def post(self, path, /, **fields):
        status, content = self.try_post(path, **fields)
        assert status == 200, content
        return content

    def map(self, slide, threshold=None):
        metadata = self.get("slide", slide=slide)
        fields = {"result": metadata["version"], "threshold": threshold or metadata["threshold"]}
        return self.get("map", slide=slide, wants_taught=True, **fields)

    def mark(self, slide, label, *path, radius_px=0):
        return self.post("mark", slide=slide, label=label, path=path, radius_px=radius_px)["change"]

    def get_tile_image(self, slide, z=0, x=0, y=0):
        result = self.get("slide", slide=slide)["version"]
        return decode_image(self.get("slide.jpg", slide=slide, result=result, z=z, x=x, y=y))

    def get_labels(self, key, tiles):
        """Return the labels that the map `key` assigns to `tiles`, rows of tiles.csv."""
        centers = zip(tiles.x + tiles.width / 2, tiles.y + tiles.height / 2, strict=True)
        return np.array([self.get("tile", x=x, y=y, **key)["cells"]["label"] for x, y in centers])


def decode_image(content):
    return np.array(Image.open(io.BytesIO(content)), int)


def build_url(viewer, slide, **view_parameters):
    return f"{viewer.url}#{urlencode({'slide': slide} | view_parameters)}"


def wait_until_idle(page):
    """Wait until the metrics and all tiles of all layers are displayed."""
    page.wait_for_function(_IS_IDLE_JS)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()
    wait_until_idle(page)


def to_screen_point(page, x, y):
    """Convert slide coordinates to window coordinates."""
    return page.evaluate(_TO_SCREEN_JS, [x, y])


def click_at(page, x, y):
    page.mouse.click(*to_screen_point(page, x, y))


def get_map_key(page):
    return page.evaluate("async () => (await import('./core/state.js')).state.map.key")


def render_slide_screenshot(page):
    """Return a screenshot in which everything but the slide and its layer is white."""
    set_visibility_js = (
        "([s, v]) => document.querySelectorAll(s).forEach((e) => (e.style.visibility = v))"
    )
    page.evaluate(set_visibility_js, [_OVERLAY_SELECTOR, "hidden"])
    pixels = decode_image(page.screenshot())[..., :3]
    page.evaluate(set_visibility_js, [_OVERLAY_SELECTOR, ""])
    scale = pixels.shape[1] / page.viewport_size["width"]
    box = {name: scale * px for name, px in page.locator("#left .map").bounding_box().items()}
    left, top = int(box["x"]) + 1, int(box["y"]) + 1
    window = np.s_[top : top + int(box["height"]) - 1, left : left + int(box["width"]) - 1]
    masked = np.full_like(pixels, 255)
    masked[window] = pixels[window]
    return masked
