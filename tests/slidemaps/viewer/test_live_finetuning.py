"""Live fine-tuning. The test models score dark as malignant, so mauve is a false positive."""

import shutil

import pytest
import shapely
from playwright.sync_api import expect

import slidemaps
from models.bundle.loader import find_bundles
from tests.support.outputs import read_features, read_shapes
from tests.support.slides import make_feature, write_geojson
from tests.support.viewer import (
    BENIGN,
    CANCER,
    FALSE_POSITIVE_BOX,
    FALSE_POSITIVE_POINT,
    SPECIAL_CHARACTER_NAME,
    TUMOR,
    ViewerClient,
    build_url,
    click_at,
    click_button,
    decode_image,
    get_map_key,
    render_slide_screenshot,
    to_screen_point,
    wait_until_idle,
)

FALSE_POSITIVE_STROKE = [(600, 480), (740, 480)]


def count_regions(client):
    return [client.map(slide)["regionCount"] for slide in (BENIGN, CANCER)]


def test_annotation_updates_all_slides_and_matches_teach(client, out, finetunable_models, tmp_path):
    assert count_regions(client) == [1, 2]
    client.mark(BENIGN, "benign", *FALSE_POSITIVE_STROKE, radius_px=60)
    assert read_shapes(out / BENIGN / "corrections.geojson", "Benign")[0].equals(
        shapely.box(*FALSE_POSITIVE_BOX)
    )
    write_geojson(
        out / CANCER / "corrections.geojson", make_feature(TUMOR, "Tumor")
    )  # as from QuPath
    assert count_regions(client) == [0, 1]
    finetune_version = client.map(CANCER)["key"]["taught"]
    saved = client.post("save-model", slide=CANCER, taught=finetune_version, name="ours")
    expected = slidemaps.teach(out, tmp_path / "ours", model=finetunable_models, slide_labels=False)
    assert [bundle.card for bundle in find_bundles(out / "models/ours")] == [
        bundle.card for bundle in expected.bundles
    ]
    assert sorted(saved["areas"], key=str) == sorted(expected.areas.to_dict("records"), key=str)
    for name, version, message in (
        ("ours", finetune_version, "exists"),
        ("other", "old", "have changed"),
    ):
        status, response = client.try_post("save-model", slide=CANCER, taught=version, name=name)
        assert status == 409 and message in response["error"]


def test_attribution_layer_follows_finetuning(client):
    def get_color_at_false_positive():
        key = client.map(BENIGN)["key"]
        zoom, (x, y) = client.get("slide", slide=BENIGN)["maxZoom"], FALSE_POSITIVE_POINT
        png = client.get("layer.png", z=zoom, x=x // 256, y=y // 256, layer="attribution", **key)
        return decode_image(png)[y % 256, x % 256]

    red, _, blue, opacity = get_color_at_false_positive()
    assert opacity and red > blue
    client.mark(BENIGN, "benign", *FALSE_POSITIVE_STROKE, radius_px=60)
    red, _, blue, opacity = get_color_at_false_positive()
    assert not opacity or blue > red  # the log-odds are no longer positive
    [layer] = [layer for layer in client.map(BENIGN)["layers"] if layer["id"] == "attribution"]
    assert layer["followsTeaching"] and "within a tile is the base model's" in layer["caption"]


def test_annotations_survive_rerun_export_and_restart(client, out, run, cohort, finetunable_models):
    client.mark(BENIGN, "benign", *FALSE_POSITIVE_STROKE, radius_px=60)
    run(cohort / "in" / BENIGN, out, model=finetunable_models, overwrite=True, overlap=0.5)
    client.mark(BENIGN, "benign", (150, 150))
    slidemaps.export(out, min_region_mm2=0.001)
    with slidemaps.view(out) as restarted:
        assert len(ViewerClient(restarted).get("marks", slide=BENIGN)["shapes"]) == 2
        assert count_regions(ViewerClient(restarted)) == count_regions(client) == [0, 1]


def test_finetuning_errors_are_reported(client, out, finetunable_models):
    assert client.mark(BENIGN, "benign", (5, 5)) is None  # background
    client.mark(BENIGN, "benign", FALSE_POSITIVE_POINT)
    (out / CANCER / "corrections.geojson").write_text("{")
    displayed = client.map(BENIGN)
    assert (
        "not a valid annotation file" in displayed["teaching"]["problem"]
        and not displayed["key"]["taught"]
    )
    (out / CANCER / "corrections.geojson").unlink()
    (out / SPECIAL_CHARACTER_NAME / "tiles.zarr/models/cnn/embeddings/0.0.0").unlink()
    with pytest.raises(AssertionError, match="is damaged"):
        client.map(SPECIAL_CHARACTER_NAME)
    shutil.rmtree(out / ".slidemaps/model-places-1")
    with (
        slidemaps.view(out) as without_model,
        slidemaps.view(out, model=finetunable_models) as with_model,
    ):
        assert "with --model" in ViewerClient(without_model).map(BENIGN)["teaching"]["problem"]
        assert ViewerClient(with_model).map(BENIGN)["key"]["taught"]
    with pytest.raises(slidemaps.SlideError, match="has the embeddings of"):
        slidemaps.view(out, model="default")


def test_page_brush_undo_and_save(open_page, viewer, out):
    page, other_tab = open_page(build_url(viewer, CANCER)), open_page(build_url(viewer, BENIGN))
    regions, path = page.locator("#regions li"), out / CANCER / "corrections.geojson"
    expect(regions).to_have_count(2)
    click_button(page, "Benign")
    page.locator("#brush-size").fill("60")
    start, end = (to_screen_point(page, *point) for point in FALSE_POSITIVE_STROKE)
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()
    expect(regions).to_have_count(1)
    assert read_shapes(path, "Benign")[0].equals(shapely.box(*FALSE_POSITIVE_BOX))
    expect(page.locator("#teaching")).to_contain_text("0.07 mm² → 0.04 mm²")
    expect(other_tab.locator("#areas")).to_contain_text("None of")
    click_button(page, "Grad-CAM")
    expect(page.locator("#left .legend")).to_contain_text("still the base model's")
    click_button(page, "Before")
    expect(regions).to_have_count(2)
    expect(page.locator("#left .legend")).not_to_contain_text("still the base model's")

    page.reload()
    expect(page.locator("#left path.mark")).to_have_count(1)
    page.keyboard.press("Control+z")
    expect(page.locator("#left path.mark")).to_have_count(0)
    assert not read_features(path)
    click_button(page, "Redo")
    expect(regions).to_have_count(1)
    click_button(page, "Save as model…")
    page.get_by_label("Name").fill("ours")
    page.keyboard.press("Enter")
    expect(page.locator("#saved tr", has_text=BENIGN)).to_have_text(f"{BENIGN}0.04 mm²0.00 mm²")
    assert len(find_bundles(out / "models/ours")) == 2


def test_suggestions_can_be_annotated_by_keyboard(open_page, viewer, out):
    page, path = open_page(build_url(viewer, BENIGN)), out / BENIGN / "corrections.geojson"
    page.get_by_label("Kind of place").select_option("Suggested to mark")
    page.keyboard.press("n")
    expect(page.locator("#tile")).to_contain_text("malignant")
    first = page.locator("#tile dd").last.inner_text()
    page.keyboard.press("b")
    expect(page.locator("#taught-tag")).to_be_visible()
    assert shapely.box(*FALSE_POSITIVE_BOX).covers(read_shapes(path, "Benign")[0])
    click_button(page, "Erase")
    click_at(page, *(int(coordinate) + 48 for coordinate in first.split(", ")))
    expect(page.locator("#taught-tag")).to_be_hidden()
    assert not read_features(path)


@pytest.mark.slow
def test_saved_model_reproduces_viewer_map_on_real_slide(open_page, real_data, run, tmp_path):
    """A benign biopsy, at a threshold low enough to produce false positives."""
    slide, settings = real_data / "biopsies/coeliac.svs", {"threshold": 0.2}
    [before] = run(slide, tmp_path / "out", model="default", **settings)
    false_positives = before.tiles.query("label == 'malignant'").nlargest(5, "p_malignant")
    with slidemaps.view(tmp_path / "out") as viewer:
        page = open_page(viewer.url)
        click_button(page, "Benign")
        image = render_slide_screenshot(page)
        for tile in false_positives.itertuples():
            click_at(page, tile.x + tile.width / 2, tile.y + tile.height / 2)
            wait_until_idle(page)
        assert (
            len(read_features(before.directory / "corrections.geojson")) == len(false_positives) > 1
        )
        assert (render_slide_screenshot(page) != image).any()
        displayed = ViewerClient(viewer).get_labels(get_map_key(page), before.tiles)
        click_button(page, "Save as model…")
        click_button(page, "Save")
        expect(page.locator("#saved")).to_contain_text("--threshold 0.2", timeout=60_000)
    [after] = run(slide, tmp_path / "again", model=tmp_path / "out/models/taught-1", **settings)
    is_scored, was_false_positive = before.tiles.status == "ok", before.tiles.label == "malignant"
    for labels in (displayed, after.tiles.label):  # too few tiles for the 99% check below
        assert (labels[was_false_positive] == "benign").mean() > 0.5
    agrees = displayed == after.tiles.label
    assert agrees[is_scored].mean() >= 0.99
    # The stored embeddings are from an int8 pass, so a tile at the threshold may differ.
    assert (abs(after.tiles.p_malignant - 0.2)[is_scored & ~agrees] < 0.05).all()
