"""The Python API as used in a notebook."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import slidemaps
from slidemaps.pipeline.inputs import find_inputs
from tests.support import slides
from tests.support.images import make_image, save_image

PROJECT_ERRORS = (slidemaps.SlideError, slidemaps.ModelError)


@pytest.fixture(scope="module")
def results(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("notebook")
    paths = [slides.write_svs_slide(directory / "a.svs"), directory / "<i>.svs"]
    return run(pd.DataFrame({"File": paths, "Patient ID": ["<b>", None]}), directory / "out")


def test_dataframe_manifest_matches_csv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(
        {"slide": ["a.svs", "sub/b.svs"], "case_id": [7, np.nan], "mpp": [None, 0.25], 2: ["x", ""]}
    )
    frame.to_csv("m.csv", index=False, float_format="%g")
    expected = find_inputs("m.csv", include_extra=True)
    for inputs in (frame, frame.set_index("slide"), [frame[:1], frame[1:].convert_dtypes()]):
        actual = find_inputs(inputs, include_extra=True)
        assert actual == expected and [s.manifest for s in actual] == [{"2": "x"}, {"2": ""}]
    with pytest.raises(slidemaps.ModelError, match="the DataFrame, row 1: the mpp '40x'"):
        find_inputs(frame.assign(mpp=[1, "40x"]))
    with pytest.raises(slidemaps.ModelError, match="needs the columns: slide"):
        find_inputs(frame.drop(columns="slide"))


def test_arrays_and_pil_images_score_like_files(model_pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stack = np.stack([make_image(is_malignant, 0, 96) for is_malignant in (False, True)])
    in_memory = slidemaps.predict([stack, Image.fromarray(stack[1]), stack[0]], model=model_pair)
    assert not list(tmp_path.iterdir())
    files = [save_image(tmp_path / f"{index}.png", pixels) for index, pixels in enumerate(stack)]
    mixed = slidemaps.predict([*files, stack[1]], "out", model=model_pair)
    assert in_memory.path.tolist() == ["image-0", "image-1", "image-2", "image-3"]
    expected = mixed.p_malignant[[0, 1, 1, 0]].tolist()
    assert in_memory.p_malignant.tolist() == pytest.approx(expected, abs=1e-5)
    assert expected[0] != expected[1] and (tmp_path / "out" / mixed.picture[2]).is_file()


def test_repr_html_escapes_user_text(results):
    html = results._repr_html_()
    assert "&lt;b&gt;" in html and "&lt;i&gt;.svs" in html and "<b>" not in html
    assert results[0]._repr_html_().startswith('<img src="data:image/png;base64,iVBOR')
    assert "&lt;i&gt;.svs failed" in results[1]._repr_html_()
    assert results[0].regions[0]._repr_svg_().startswith("<svg")


def test_results_expose_regions_and_cohort_tables(results):
    [tumor], [benign] = results[0].malignant_regions, results[0].benign_regions
    assert tumor.polygon.bounds == (288, 192, 480, 384) and benign == results[0].regions[0]
    assert results.parts[["slide", "patient", "name"]].values.tolist() == [["a.svs", "<b>", "1"]]
    assert results.patients.slides_failed.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda _: slidemaps.run(5, "out"), "expected a path, but was given the int 5"),
        (lambda _: slidemaps.run(np.zeros((9, 9, 3)), "out"), "expected a path"),
        (lambda _: slidemaps.run("a.svs", None), "out must be a string or a path, not None"),
        (lambda _: slidemaps.run("a.svs", "out", threshold="0.5"), "must be a number, not the str"),
        (lambda _: slidemaps.run("a.svs", "out", workers=1.5), "must be an integer"),
        (lambda _: slidemaps.run("a.svs", "out", overwrite="no"), "must be True or False"),
        (lambda _: slidemaps.run("a.svs", "out", model=object()), "name or directory"),
        (lambda _: slidemaps.predict(np.zeros((96, 96, 3))), "must be uint8"),
        (lambda _: slidemaps.predict(np.zeros((3, 96, 96), np.uint8)), r"not \(3, 96, 96\)"),
        (lambda _: slidemaps.predict(None), "a path, an array or a PIL image, not None"),
        (lambda _: slidemaps.predict([]), "no images"),
        (lambda _: slidemaps.open_results(None), "expected a path"),
        (lambda results: slidemaps.validate(results, "out", benign=[1]), "each of benign must"),
        (lambda results: results["b.svs"], "^there is no slide 'b.svs' among a.svs"),
        (lambda results: results[1.5], "must be its name or index"),
    ],
)
def test_wrong_type_raises_project_error(results, tmp_path, monkeypatch, call, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PROJECT_ERRORS, match=cause):
        call(results)
    assert not list(tmp_path.iterdir())
