"""The viewer's HTTP API and its access control."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import slidemaps
from slidemaps.results import messages
from tests.support import slides
from tests.support.outputs import build_command, hash_outputs
from tests.support.slides import PINK, PURPLE, make_background, paint_box
from tests.support.viewer import (
    CANCER,
    FALSE_POSITIVE_POINT,
    SPECIAL_CHARACTER_NAME,
    ViewerClient,
    decode_image,
)


def test_get_rejects_unknown_paths_and_missing_token(client):
    key = client.map(CANCER)["key"]
    relative_paths = ["../server.py", "%2e%2e/server.py", "core/../../server.py", "slides.csv"]
    tokenless_paths = ["/", "/api/slides", "/main.js", f"/{'0' * 32}/api/slides"]
    for path in [*tokenless_paths, *(client.root + item for item in relative_paths)]:
        status, content = client.request(path)
        assert status == 404 and b"out of date" in content, path
    assert client.try_get("slide", slide=f"../out/{CANCER}")[0] == 404
    assert client.try_get("layer.png", z=0, x=0, y=0, layer="label", **key)[0] == 404
    assert client.try_get("layer.png", z=99, x=0, y=0, layer="labels", **key)[0] == 404
    assert client.try_get("tile", x="nan", y=0, **key)[0] == 400


def test_post_requires_token_and_same_origin(client, out):
    before, path = hash_outputs(out), f"{client.root}api/mark"
    payload = {"slide": CANCER, "label": "benign", "path": [FALSE_POSITIVE_POINT], "radius_px": 0}
    assert client.request(f"/{'0' * 32}/api/mark", payload, client.same_origin_headers)[0] == 404
    for headers in (
        {},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{client.port + 1}"},
        client.same_origin_headers | {"Sec-Fetch-Site": "same-site"},
        client.same_origin_headers | {"Content-Type": "text/plain"},
    ):
        assert client.request(path, payload, headers)[0] == 403, headers
    assert client.try_get("mark", **payload)[0] == 405
    for invalid_fields in ({"label": "tumour"}, {"path": []}, {"radius_px": -1}):
        assert client.try_post("mark", **payload | invalid_fields)[0] == 400
    for name in ("../up", "a/b", ".hidden", "line\n"):
        assert client.try_post("save-model", slide=CANCER, taught="", name=name)[0] == 400
    assert hash_outputs(out) == before


def test_threshold_preview_matches_export(client, out):
    tiles = slidemaps.open_results(out)[CANCER].tiles
    threshold = round(float(np.mean(np.unique(tiles.p_malignant.round(1))[-2:])), 2)
    stored, live = client.map(CANCER), client.map(CANCER, threshold)
    labels = client.get_labels(live["key"], tiles)
    assert len(stored["regions"]) == 2 and len(live["regions"]) == 1
    exported = slidemaps.export(out, threshold=threshold)[CANCER]
    assert live["areas"] == messages.format_areas(exported.finished_summary) != stored["areas"]
    assert labels.tolist() == exported.tiles.label.tolist()
    status, response = client.try_get("layer.png", z=0, x=0, y=0, layer="labels", **stored["key"])
    assert status == 409 and response["isStale"]


def test_missing_stores_are_reported_not_rendered(client, out):
    labels = {"z": 0, "x": 0, "y": 0, "layer": "labels"}
    expected_png = client.get("layer.png", **labels, **client.map(CANCER)["key"])
    shutil.rmtree(out / CANCER / "maps.zarr")
    assert "maps.zarr is gone" in client.get("slide", slide=CANCER)["notices"][0]
    map_response = client.map(CANCER)
    assert not any(layer["isHeatmap"] for layer in map_response["layers"])
    assert (
        client.get("layer.png", **labels, **map_response["key"]) == expected_png
        and decode_image(expected_png).any()
    )
    shutil.rmtree(out / CANCER / "tiles.zarr")
    assert "has no tiles.zarr" in client.try_get("slide", slide=CANCER)[1]["error"]
    (out / SPECIAL_CHARACTER_NAME / "tiles.zarr/status/0.0").unlink()
    with pytest.raises(AssertionError, match=r"tiles\.zarr is damaged"):
        client.map(SPECIAL_CHARACTER_NAME)


def test_only_corrupt_tiles_are_striped(run, tmp_path):
    pixels = paint_box(make_background(2048, 2048), (0, 0, 2048, 2048))
    path = slides.write_tiff(tmp_path / "a.tiff", pixels, compression="jpeg")
    run(slides.corrupt_tile(path, 9), tmp_path / "out")
    with slidemaps.view(tmp_path / "out") as viewer:
        tile = ViewerClient(viewer).get_tile_image("a.tiff")
    damaged, intact = tile[34:62, 34:62], tile[72:]
    assert 0.3 < (damaged.max(axis=2) < 90).mean() < 0.7
    assert np.abs(intact - PINK).max() < 12


def test_modified_slide_falls_back_to_preview(run, tmp_path):
    run(slides.write_svs_slide(tmp_path / "a.svs"), tmp_path / "out")
    (tmp_path / "copy").mkdir()
    shutil.copy(tmp_path / "a.svs", tmp_path / "copy")
    slides.write_svs_slide(tmp_path / "a.svs", make_background(960, 768))
    for directory in (None, tmp_path / "copy"):
        with slidemaps.view(tmp_path / "out", slides=directory) as viewer:
            notices = (client := ViewerClient(viewer)).get("slide", slide="a.svs")["notices"]
            assert ("preview only" in str(notices)) == (directory is None)
            assert client.get_tile_image("a.svs")[72, 96] == pytest.approx(PURPLE, abs=8)


def test_annotations_load_from_sidecar_or_option(client, out, tmp_path):
    [shape] = client.get("outlines", slide=CANCER)["shapes"]
    assert (shape["name"], shape["label"]) == ("Tumor", "malignant")
    assert np.max(shape["rings"], axis=(0, 1)).tolist() == [480, 384]
    (annotation_directory := tmp_path / "drawn").mkdir()
    (annotation_directory / "case 10.geojson").write_text("{")
    with slidemaps.view(out, annotations=annotation_directory) as viewer:
        assert not ViewerClient(viewer).get("outlines", slide=CANCER)["shapes"]
        assert "not a valid" in ViewerClient(viewer).get("outlines", slide="case 10.svs")["problem"]


def test_read_only_directory_is_served_without_writes(client, out, monkeypatch):
    monkeypatch.setattr(
        os, "access", lambda path, mode: not mode & os.W_OK
    )  # root may write anywhere
    before = sorted(out.rglob("*"))
    assert not client.get("slide", slide=CANCER)["isWritable"]
    assert client.get("suggestions", **client.map(CANCER)["key"])
    with pytest.raises(AssertionError, match="cannot be written"):
        client.mark(CANCER, "benign", FALSE_POSITIVE_POINT)
    assert sorted(out.rglob("*")) == before


def test_finetuning_and_saving_import_no_runtime(out):
    script = f"""if True:
        import sys, slidemaps
        from tests.support.viewer import ViewerClient
        client = ViewerClient(slidemaps.view(sys.argv[1]))
        client.mark({CANCER!r}, "benign", {FALSE_POSITIVE_POINT})
        taught = client.map({CANCER!r})["key"]["taught"]
        client.post("save-model", slide={CANCER!r}, taught=taught, name="ours")
        assert not {{"torch", "onnxruntime"}} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script, out], check=True)


def test_view_listens_on_loopback_until_sigint(out):
    with psutil.Popen(build_command("view", out), stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("Open http://127.0.0.1:")
        assert [item.laddr.ip for item in process.net_connections()] == ["127.0.0.1"]
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 0
