"""Rendering: histology stays visible, and each kind of tissue is distinguishable."""

import itertools
import shutil

import cv2
import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image

import slidemaps
from models.bundle.card import ConfidentRanges
from slidemaps.analysis.slide_map import SlideMap
from slidemaps.images import prediction
from slidemaps.pipeline import inspection
from slidemaps.rendering import styles
from slidemaps.rendering.layers import Overlay, build_layers
from slidemaps.rendering.markers import locate_region_markers
from slidemaps.results.label_map import Region
from slidemaps.results.map_store import MapStore
from slidemaps.results.source_slide import read_close_up
from slidemaps.results.tile_store import open_tile_store
from tests.support import cohort, slides
from wsi.geometry import SizePx

SLIDE_BOX = (0, 0, 1920, 1152)
# Machado, Oliveira and Fernandes (2009), on linear RGB.
COLOR_VISION_MATRICES = {
    "usual": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


class RenderedSlide:
    def __init__(self, output_directory, name="Case 1.svs"):
        self.result = slidemaps.open_results(output_directory)[name]
        self.maps, summary = (
            MapStore(self.result.directory / "maps.zarr"),
            self.result.finished_summary,
        )
        tiles = open_tile_store(self.result.directory / "tiles.zarr")
        self.slide_map = SlideMap.from_store(tiles, summary.threshold, summary.min_region_mm2)

    @property
    def layers(self):
        return {
            layer.id: layer
            for layer in build_layers(
                self.result.finished_summary, self.slide_map.label_map, self.maps.channels
            )
        }

    def render_rgba(self, layer, box=SLIDE_BOX, step=1):
        size = SizePx(box[2] // step, box[3] // step)
        return Overlay(self.slide_map.label_map, self.maps, box, size).render_layer(
            self.layers[layer]
        )


def crop_box(image, box, inset=0):
    left, top, right, bottom = box
    return image[top + inset : bottom - inset, left + inset : right - inset]


def contains_color(image, style):
    return (image[..., :3] == style.color).all(axis=-1).any()


def simulate_vision(colors, vision):
    """Return `colors` in CIELAB, as perceived with the color `vision` type."""
    linear = (np.reshape(colors, (1, -1, 3)) / 255) ** 2.2 @ np.transpose(
        COLOR_VISION_MATRICES[vision]
    )
    return cv2.cvtColor(linear.clip(0, 1).astype(np.float32), cv2.COLOR_LRGB2Lab)[0]


def test_labels_layer_draws_tumor_contour_only(cohort_output):
    opacity = RenderedSlide(cohort_output).render_rgba("labels")[..., 3]
    assert (opacity[288:768, [384, 959]] == 255).all() and (
        opacity[[288, 767], 384:960] == 255
    ).all()
    assert 0 < crop_box(opacity, cohort.TUMOR_BOX, 4).mean() < 0.15 * 255
    for box in (cohort.TUMOR_BOX, cohort.SMALL_TUMOR_BOX, cohort.BLURRED_BOX):
        assert crop_box(opacity, box).any()
        crop_box(opacity, box)[:] = 0
    assert not opacity.any()
    # These models are never confident, and the legend says so of the unmarked tissue.
    legend_styles = RenderedSlide(cohort_output).layers["labels"].legend_styles
    assert styles.UNMARKED_UNCERTAIN_BENIGN in legend_styles


@pytest.mark.parametrize("layer", ["probability", "gradcam", "rollout", "siou"])
def test_heatmap_is_transparent_on_benign_but_not_unscored_tissue(cohort_output, layer):
    opacity = RenderedSlide(cohort_output).render_rgba(layer)[..., 3]
    assert not crop_box(opacity, cohort.STROMA_ROI).any()
    assert (
        crop_box(opacity, cohort.TUMOR_BOX).mean() > 0.3 * 255
        and opacity[300:700, 400:900].max() < 200
    )
    assert crop_box(opacity, cohort.BLURRED_BOX).all()
    assert np.array_equal(
        styles.blend_heatmap(cohort.make_benign_pixels(), np.zeros((3, 3))),
        cohort.make_benign_pixels(),
    )


def test_confidence_levels_have_distinct_styles(cohort_output):
    rendered = RenderedSlide(cohort_output)
    table, confident_ranges = (
        rendered.slide_map.table,
        ConfidentRanges(benign_up_to=0.2, malignant_from=0.8),
    )
    x, probabilities = table.boxes[:, 0], table.probabilities
    rendered.slide_map = rendered.slide_map.copy_with(
        models=[
            model.model_copy(update={"sure": confident_ranges}) for model in table.record.models
        ],
        probabilities=probabilities._replace(
            malignant=np.select(
                [x == 864, x == 1056],
                [0.4 + 0.2 * table.is_malignant, 0.4],
                probabilities.malignant,
            )
        ),
        is_ood=np.isin(x, (192, 384)),
    )
    labels = rendered.render_rgba("labels")
    for left, style in {
        192: styles.OOD_BENIGN,
        384: styles.OOD_MALIGNANT,
        576: styles.CONFIDENT_MALIGNANT,
        864: styles.UNCERTAIN_MALIGNANT,
    }.items():
        colors = np.unique(labels[400:600, left + 10 : left + 86, :3].reshape(-1, 3), axis=0)
        assert set(map(tuple, colors.tolist())) == {
            style.color,
            style.tint_color or style.color,
        }
        assert style in rendered.layers["labels"].legend_styles
    unsure_benign, sure_benign = np.s_[400:600, 1066:1142], np.s_[400:600, 1200:1400]
    certainty = rendered.render_rgba("certainty")
    for image in (labels, certainty):
        assert contains_color(image[unsure_benign], styles.UNCERTAIN_BENIGN)
    assert not labels[sure_benign].any()
    assert contains_color(certainty[sure_benign], styles.CONFIDENT_BENIGN)
    assert styles.UNMARKED_CONFIDENT_BENIGN in rendered.layers["labels"].legend_styles


def test_tissue_outside_roi_is_never_transparent(cohort_output):
    rendered = RenderedSlide(cohort_output, "region.svs")
    for layer in rendered.layers:
        assert crop_box(rendered.render_rgba(layer)[..., 3], cohort.TUMOR_BOX).all()
    assert not crop_box(rendered.render_rgba("labels")[..., 3], cohort.STROMA_ROI).any()


@pytest.mark.parametrize("vision", COLOR_VISION_MATRICES)
def test_styles_are_colorblind_safe(vision):
    colors = [*{style.color for style in (*styles.LABEL_STYLES, styles.INK)}, slides.PINK]
    for first, second in itertools.combinations(simulate_vision(colors, vision), 2):
        assert np.linalg.norm(first - second) > 15
    for ramp in (styles.HEATMAP_COLORMAP, styles.BENIGN_HEATMAP_COLORMAP, styles.SIOU_COLORMAP):
        lightness = simulate_vision(ramp.colorbar[0, ::16], vision)[:, 0]
        assert (np.diff(lightness) < 0).all() and lightness[0] - lightness[-1] > 30


@pytest.mark.parametrize("vision", COLOR_VISION_MATRICES)
@pytest.mark.parametrize("background", [(255, 255, 255), slides.PINK, slides.PURPLE])
def test_attribution_signs_are_colorblind_safe(vision, background):
    image = np.full((1, 5, 3), background, np.uint8)
    values = np.array([[-1, -0.5, 0, 0.5, 1]])
    blended = styles.blend_heatmap(image, values, styles.ATTRIBUTION_COLORMAP)
    assert np.array_equal(blended[0, 2], background)
    negative, zero, positive = np.split(simulate_vision(blended, vision), [2, 3])
    assert np.linalg.norm(negative[:, None] - positive, axis=-1).min() > 20
    assert np.linalg.norm(positive - zero, axis=-1).min() > 15


def test_attribution_layer_shows_stored_log_odds(cohort_output):
    rendered = RenderedSlide(cohort_output)
    heatmap_ids = [layer.id for layer in rendered.layers.values() if layer.colormap]
    assert heatmap_ids[0] == "attribution"
    assert rendered.layers["attribution"].limit_labels == ("−6", "+6 log-odds")
    rgba = rendered.render_rgba("attribution", step=16)  # one pixel per cell
    log_odds = rendered.result.maps()["attribution"].compute()
    is_scored = np.isfinite(log_odds)
    assert np.nanmin(log_odds) < -1 and np.nanmax(log_odds) > 1
    expected = styles.ATTRIBUTION_COLORMAP(np.clip(log_odds / 6, -1, 1))
    assert np.array_equal(rgba[is_scored], expected[is_scored])
    assert not rgba[:6, :, 3].any()  # background


def test_rollout_layer_is_unweighted_within_malignant_tissue(cohort_output, monkeypatch):
    monkeypatch.setattr("slidemaps.rendering.layers.blur_tile_seams", lambda heatmap, _: heatmap)
    rendered = RenderedSlide(cohort_output)
    channels = tifffile.imread(rendered.result.directory / "maps.ome.tiff")
    assert rendered.maps.channels[1] == "attribution"
    stored = channels[rendered.maps.channels.index("rollout vit")]
    display_max = rendered.slide_map.table.record.models[1].heatmap.display_max
    rendered.slide_map = rendered.slide_map.copy_with(threshold=0)  # even where p is near 0
    is_scored = np.isfinite(stored)
    expected = styles.HEATMAP_COLORMAP(stored / display_max)[is_scored]
    assert np.array_equal(rendered.render_rgba("rollout", step=16)[is_scored], expected)


@pytest.mark.parametrize("step", [1, 4])
def test_adjacent_tiles_have_no_seam(cohort_output, step):
    rendered, side = RenderedSlide(cohort_output), 640
    for layer in rendered.layers:
        tiles = [
            [rendered.render_rgba(layer, (x, y, side, side), step) for x in (0, side)]
            for y in (0, side)
        ]
        joined = np.vstack([np.hstack(row) for row in tiles]).astype(int)
        assert (
            np.abs(joined - rendered.render_rgba(layer, (0, 0, 2 * side, 2 * side), step)).max()
            <= 4
        )


def test_small_region_survives_downsampling(cohort_output):
    rendered = RenderedSlide(cohort_output)
    for x in (0, 100, 200):
        assert contains_color(
            rendered.render_rgba("labels", (1152 + x, 0, 768, 768), 192), styles.UNCERTAIN_MALIGNANT
        )


@pytest.mark.parametrize(("layer", "channel"), [("gradcam", "gradcam cnn"), ("attribution",) * 2])
def test_drawn_heatmap_area_is_true_area(cohort_output, tmp_path, layer, channel):
    shutil.copytree(cohort_output / "Case 2.svs", tmp_path / "Case 2.svs")
    rendered = RenderedSlide(tmp_path, "Case 2.svs")
    store = MapStore(rendered.result.directory / "maps.zarr", is_finished=False).get_level(0)
    peak = (
        6
        if layer == "attribution"
        else rendered.slide_map.table.record.models[0].heatmap.display_max
    )
    values = np.zeros(store.shape[1:], np.float32)
    for top, left in itertools.product(range(10, 60, 17), range(10, 110, 17)):
        values[top : top + 6, left : left + 6] = peak
    store[rendered.maps.channels.index(channel)] = values
    half_opacity = rendered.layers[layer].colormap(np.array([[0.5]]))[0, 0, 3]
    for step in (8, 24, 48):
        drawn_fraction = (rendered.render_rgba(layer, step=step)[..., 3] >= half_opacity).mean()
        assert drawn_fraction == pytest.approx((values > 0).mean(), rel=0.25)


def test_region_markers_number_by_rank_and_ring_small_regions(cohort_output):
    regions = RenderedSlide(cohort_output).slide_map.regions
    large, small = locate_region_markers(regions, SLIDE_BOX, (240, 144))
    assert (large.number, large.has_ring, small.number, small.has_ring) == (1, False, 2, True)
    assert small.anchor.tolist() == [1584 / 8, 240 / 8]
    assert np.hypot(*small.number_center - small.anchor) > 18  # clear of the ring
    [visible] = locate_region_markers(regions, (1200, 0, 720, 720), (720, 720))
    assert (visible.number, visible.has_ring) == (2, False)
    boxes = [shapely.box(50, 50, 80, 70), shapely.box(88, 38, 92, 42)]
    adjacent = [Region("malignant", box, 1, None) for box in boxes]
    first, second = locate_region_markers(adjacent, (0, 0, 200, 200), (200, 200))
    assert np.hypot(*first.number_center - second.anchor) > 36  # not beside the other's ring
    assert locate_region_markers([], SLIDE_BOX, (240, 144)) == []


@pytest.mark.parametrize("overlap", [0, 0.5])
def test_live_map_matches_export(run, tmp_path, overlap):
    run(
        slides.write_svs_slide(tmp_path / "a.svs", cohort.make_tumor_pixels()),
        tmp_path / "out",
        overlap=overlap,
    )
    slidemaps.export(tmp_path / "out", min_region_mm2=0.03)
    rendered = RenderedSlide(tmp_path / "out", "a.svs")
    threshold = float(np.nanquantile(rendered.slide_map.table.p_malignant, 0.6))
    live, [stored] = (
        rendered.slide_map.copy_with(threshold),
        slidemaps.export(tmp_path / "out", threshold=threshold),
    )
    assert stored.finished_summary.malignant_mm2 > rendered.result.finished_summary.malignant_mm2
    assert live.metrics == {name: getattr(stored.finished_summary, name) for name in live.metrics}
    prediction = stored.maps()["prediction"].compute()
    step = len(prediction) // len(live.label_map.prediction)
    assert np.array_equal(prediction, np.kron(live.label_map.prediction, np.ones((step, step))))


def test_overview_has_probability_panel_and_tumor_close_up(cohort_output):
    directory = cohort_output / "Case 1.svs"
    overview, ramp = (
        np.asarray(Image.open(directory / "overview.png")),
        styles.HEATMAP_COLORMAP.colorbar,
    )
    matches = cv2.matchTemplate(overview, ramp, cv2.TM_SQDIFF_NORMED) < 1e-6
    assert matches.sum() == 3  # probability and two heatmaps
    ramp = styles.ATTRIBUTION_COLORMAP.colorbar
    assert (cv2.matchTemplate(overview, ramp, cv2.TM_SQDIFF_NORMED) < 1e-6).sum() == 2
    close_up = read_close_up(open_tile_store(directory / "tiles.zarr"))
    x, y, width, height = close_up.box_px
    middle = close_up.pixels[height // 2 - 50 : height // 2 + 50, width // 2 - 50 : width // 2 + 50]
    assert middle.mean(axis=(0, 1)) == pytest.approx(slides.PURPLE, abs=4)
    assert (
        np.abs(
            close_up.pixels - cohort.make_tumor_pixels()[y : y + height, x : x + width].astype(int)
        ).mean()
        < 6
    )


def record_panels(module, monkeypatch):
    panels, compose_panels = [], module.compose_panels
    monkeypatch.setattr(
        module,
        "compose_panels",
        lambda *arguments: panels.extend(arguments[1]) or compose_panels(*arguments),
    )
    return panels


def test_predict_heatmap_is_continuous_across_tiles(model_pair, tmp_path, monkeypatch):
    """Isolated benign tiles in a tumor are the worst case for a network without context."""
    pixels = slides.paint_box(slides.make_background(384, 384), (0, 0, 384, 384), slides.PURPLE)
    for x, y in ((96, 96), (288, 192)):
        slides.paint_box(pixels, (x, y, x + 96, y + 96))
    panels = record_panels(prediction, monkeypatch)
    heatmaps, blend_heatmap = [], styles.blend_heatmap
    monkeypatch.setattr(
        styles,
        "blend_heatmap",
        lambda *arguments: heatmaps.append(arguments[1]) or blend_heatmap(*arguments),
    )
    slidemaps.predict(pixels, tmp_path, model=model_pair, mpp=1)
    assert len(heatmaps) == 3 and contains_color(panels[0].pixels, styles.UNCERTAIN_MALIGNANT)
    assert (panels[1].title, panels[1].limit_labels) == ("Attribution", ("−6", "+6 log-odds"))
    assert heatmaps[0][144, 144] < 0 < heatmaps[0][48, 48]
    for heatmap in heatmaps[1:]:  # unblended, its whole range is crossed within one cell of 16 px
        assert np.abs(heatmap[:, 16:] - heatmap[:, :-16]).max() < 0.6 * np.ptp(heatmap)
    panels.clear()
    slidemaps.predict(pixels[96:192, 96:192], tmp_path / "benign", model=model_pair, mpp=1)
    assert panels[2].colormap == styles.BENIGN_HEATMAP_COLORMAP and "“benign”" in panels[2].caption


def test_predict_draws_attribution_of_requested_class(model_pair, tmp_path, monkeypatch):
    panels, pixels = (
        record_panels(prediction, monkeypatch),
        np.full((96, 96, 3), slides.PURPLE, "u1"),
    )
    options = {"model": model_pair[0], "mpp": 1}
    slidemaps.predict(pixels, tmp_path, attribution_class="Benign", **options)
    red, _, blue = panels[1].pixels.mean(axis=(0, 1))
    assert panels[1].title == "Attribution: benign" and red < slides.PURPLE[0] and blue > red
    with pytest.raises(slidemaps.SlideError, match="one of benign, malignant, not 'DCIS'"):
        slidemaps.predict(pixels, attribution_class="DCIS", **options)


def test_contact_sheet_shows_failure_cause(cohort_output, tmp_path, monkeypatch):
    panels = record_panels(inspection, monkeypatch)
    [error] = slidemaps.info(cohort_output.parent / "in/unopenable.svs", tmp_path).error
    assert panels[0].title.endswith("failed") and panels[0].caption == error
