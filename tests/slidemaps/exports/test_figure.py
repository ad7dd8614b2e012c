"""`slidemaps figure` and `slide.plot()`."""

import shutil
import xml.etree.ElementTree as ET

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

import slidemaps
from slidemaps.cli import main
from slidemaps.exports import figure as figure_export
from tests.support import cohort
from tests.support.stored_formats import extract_format_1

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def slide(cohort_output):
    return slidemaps.open_results(cohort_output)["Case 1.svs"]


def test_svg_has_text_and_vector_polygons(slide, tmp_path):
    arguments = ["figure", str(slide.directory), "-o", str(tmp_path / "a.svg")]
    assert (
        main([*arguments, "--layers", "labels", "rollout+labels", "--box", "0", "0", "1200", "900"])
        == 0
    )
    svg_root = ET.parse(tmp_path / "a.svg").getroot()
    texts = [text.text for text in svg_root.iter(f"{SVG}text")]
    assert {"A", "B", "Labels (threshold 0.5)", "Called malignant, unsure", "200 µm"} <= set(texts)
    assert "Case 1" not in (tmp_path / "a.svg").read_text("utf-8")  # may identify a patient
    polygons = [p for p in svg_root.iter(f"{SVG}path") if "stroke: #faa000" in p.get("style", "")]
    assert len(polygons) >= 4  # in each panel and each legend
    assert float(svg_root.get("width").removesuffix("pt")) == pytest.approx(180 / 25.4 * 72)


def test_pdf_embeds_truetype_and_png_has_requested_size(slide, tmp_path):
    pdf = slidemaps.figure(slide, tmp_path / "new/a.PDF", layers="labels", dpi=72).read_bytes()
    assert pdf.startswith(b"%PDF") and b"/FontFile2" in pdf and b"/Type3" not in pdf
    with Image.open(slidemaps.figure(slide, tmp_path / "a.png", width_mm=127, dpi=100)) as image:
        assert image.width == 500 and image.info["dpi"] == pytest.approx((100, 100), abs=0.1)


def test_plot_aligns_image_polygons_and_scale_bar(slide):
    figure = slide.plot(["labels"], box=(250, 130, 1000, 777), dpi=100)
    axes = figure.axes[0]
    assert (axes.get_xlim(), axes.get_ylim()) == ((250, 1250), (907, 130))
    assert axes.bbox.height / axes.bbox.width == pytest.approx(0.777)
    polygon = shapely.Polygon(axes.patches[-1].get_path().vertices)
    assert polygon.equals(shapely.box(*cohort.TUMOR_BOX))
    [image] = axes.images
    left, right, bottom, top = image.get_extent()
    rows, columns = np.nonzero(image.get_array()[..., 1] < 110)
    step = (right - left) / image.get_array().shape[1]
    dark = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) * step
    assert dark + (left, top) * 2 == pytest.approx(cohort.TUMOR_BOX, abs=2 * step) and bottom >= 907
    [bar] = axes.lines
    assert (
        np.ptp(bar.get_xdata()) * 1000 == pytest.approx(200)
        and axes.texts[0].get_text() == "200 µm"
    )
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_plot_selects_region_by_rank_and_reports_roi(slide, cohort_output):
    assert np.mean(slide.plot("slide", region=2, dpi=50).axes[0].get_xlim()) == 1584
    figure = slidemaps.open_results(cohort_output)["region.svs"].plot("gradcam", dpi=50)
    legend_text = " ".join(text.get_text() for text in figure.axes[-1].texts)
    assert (
        "Only a region was scored" in legend_text
        and "Not scored: outside the region" in legend_text
    )


def test_figure_replaces_only_unmodified_output(slide, tmp_path):
    path, fast_options = tmp_path / "a.svg", {"layers": "slide", "dpi": 50}
    path.write_text("mine")
    with pytest.raises(slidemaps.SlideError, match="not from slidemaps"):
        slidemaps.figure(slide, path, **fast_options)
    assert path.read_text() == "mine"
    path.unlink()
    for _ in range(2):
        slidemaps.figure(slide, path, **fast_options)
    assert not list(tmp_path.glob("*.kept*"))
    path.write_text("edited")
    slidemaps.figure(slide, path, **fast_options)
    assert (tmp_path / "a.kept.svg").read_text() == "edited"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": "heat"}, "no layer 'heat', but slide, labels"),
        ({"layers": "gradcam+rollout"}, "two colour scales"),
        ({"layers": ["slide"] * 17}, "at most 16"),
        ({"layers": 3}, "--layers must be names"),
        ({"box": (5000, 0, 100, 100)}, "1920 × 1152"),
        ({"box": (100, 100, -50, 50)}, "must cover"),
        ({"box": (0, 0, np.nan, 100)}, "four numbers"),
        ({"box": "all"}, "four numbers"),
        ({"box": (0, 0, 99, 99), "region": 1}, "not both"),
        ({"region": 3}, "has 2 regions"),
        ({"dpi": "300"}, "--dpi must be a number"),
        ({"dpi": 1200, "width_mm": 1000}, "lower --dpi"),
        ({"width_mm": 60, "columns": 4}, "lower --columns"),
    ],
)
def test_plot_rejects_invalid_options(slide, options, cause):
    with pytest.raises(slidemaps.SlideError, match=cause):
        slide.plot(**options)


def test_figure_rejects_invalid_paths_without_writing(cohort_output, slide, tmp_path):
    for result, name, cause in (
        (cohort_output / "unopenable.svs", "a.png", "has no results"),
        (slide.directory, "a.docx", "must end in .png, .pdf or .svg"),
    ):
        with pytest.raises(slidemaps.SlideError, match=cause):
            slidemaps.figure(result, tmp_path / name)
    with pytest.raises(slidemaps.SlideError, match="several slides"):
        slidemaps.figure(cohort_output, tmp_path / "a.png", layers="labels")
    assert not list(tmp_path.iterdir())


def test_default_plot_has_attribution_first_and_numbered_regions(slide):
    figure = slide.plot(dpi=50)
    texts = [text.get_text() for text in figure.axes[-1].texts]
    expected = ["Attribution", "+6 log-odds", "Grad-CAM", "Only in tissue called malignant"]
    assert [text for text in texts if text in expected] == expected
    numbers = {text.get_text(): text.get_position() for text in figure.axes[1].texts[1:]}
    assert list(numbers) == ["1", "2"]
    for point, box in zip(
        numbers.values(), (cohort.TUMOR_BOX, cohort.SMALL_TUMOR_BOX), strict=True
    ):
        assert shapely.box(*box).distance(shapely.Point(point)) < 150


def test_cohort_figure_ranks_slides_without_names(cohort_output, tmp_path, monkeypatch):
    figures, draw = [], figure_export.draw_cohort_figure
    monkeypatch.setattr(
        figure_export, "draw_cohort_figure", lambda *args: figures.append(draw(*args)) or figures[0]
    )
    svg = slidemaps.figure(cohort_output, tmp_path / "cohort.svg").read_text("utf-8")
    assert "Case" not in svg and "Called malignant (" in svg
    assert "scored tissue: 1 slide" in figures[0].get_supxlabel().replace("\n", " ")
    scores, fractions = figures[0].axes
    rows = [int(label.get_text()) - 1 for label in fractions.get_xticklabels()]
    expected = pd.read_csv(cohort_output / "slides.csv").iloc[rows]
    points = np.vstack([line.get_xydata() for line in scores.lines if line.get_marker() != "None"])
    assert len(rows) == 6 and expected.slide_score.is_monotonic_decreasing
    assert points[points[:, 0].argsort(), 1] == pytest.approx(expected.slide_score, abs=1e-5)
    heights = [bar.get_height() for bar in sorted(fractions.patches, key=lambda bar: bar.get_x())]
    assert heights == pytest.approx(expected.malignant_fraction.tolist(), abs=1e-5)


def test_format_1_plot_uses_moved_slide_or_preview(tmp_path, caplog):
    slide = slidemaps.open_results(extract_format_1(tmp_path) / "out")["synthetic.svs"]
    zoom_options = {"box": (100, 100, 200, 200), "dpi": 50}
    assert slide.plot(slides=tmp_path / "slides", **zoom_options).axes[0].get_xlim() == (100, 300)
    with pytest.raises(slidemaps.SlideError, match="`run --overwrite` adds it"):
        slide.plot("attribution")
    assert slidemaps.figure(tmp_path / "out", tmp_path / "cohort.png", dpi=50).exists()
    shutil.rmtree(tmp_path / "slides")
    assert len(slide.plot(dpi=50).axes) == 4 + 1 and "coarse preview" in caplog.text
    with pytest.raises(slidemaps.SlideError, match="--slides"):
        slide.plot(**zoom_options)
