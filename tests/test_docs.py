"""Execute the examples of the README and the manual, and check their links and option names."""

import re
import shutil
import tomllib
from pathlib import Path

import pytest
import tifffile

import slidemaps
from slidemaps.cli import build_app
from slidemaps.cluster.job_script import read_config
from slidemaps.commands import COMMANDS
from tests.support import encoders, slides
from tests.support import manual_inputs as inputs
from tests.support.finetuning import copy_with_references
from tests.support.manual import PAGES, ROOT, read_code_blocks, read_heading_anchors
from tests.support.manual_runner import ExampleRunner

OPTION = r"(?<![\w-])--[a-z][a-z0-9-]+"
OTHER_PROGRAMS_OPTIONS = {
    "dask": {"--nthreads", "--nworkers"},
    "pip": {"--ignore-requires-python", "--index-url"},
    "QuPath": {"--no-crop"},
    "sbatch": {"--array", "--clusters", "--cpus-per-task", "--gres", "--mem", "--wrap"},
    "uv": {"--python"},
    "vips": {"--pyramid", "--tile"},
}
README = ROOT / "README.md"


@pytest.fixture(scope="module")
def tiny_model(model_pair, tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual-model") / "cnn"
    return copy_with_references(model_pair[0], directory, [slides.PINK, slides.PURPLE])


@pytest.fixture(scope="module")
def readme_directory(scheduler, tmp_path_factory):
    """The working directory after the README's examples, which use the bundled pair.

    `slides/a.svs` is a crop of the demo slide with tumour and stroma, and `out` holds its results.
    """
    directory, runner = tmp_path_factory.mktemp("readme"), ExampleRunner(scheduler)

    def crop_demo_slide():
        pixels = tifffile.imread("slidemaps-demo/input/synthetic.svs")
        slides.write_svs_slide(Path("slides/a.svs"), pixels[900:1570, 1350:2310])

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        inputs.write_slide("biopsy.svs", 0)
        runner.user_actions["slidemaps demo"] = crop_demo_slide
        runner.run_page(README)
    return directory


@pytest.fixture
def runner(scheduler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encoders.use_offline_hub(monkeypatch, tmp_path / "hub")
    return ExampleRunner(scheduler)


def copy_readme_results(runner, request):
    shutil.copytree(request.getfixturevalue("readme_directory"), ".", dirs_exist_ok=True)


def prepare_viewing(runner, request):
    copy_readme_results(runner, request)
    runner.user_actions["slidemaps review export"] = inputs.write_review_answers


def prepare_validation(runner, request):
    copy_readme_results(runner, request)
    shutil.copytree("out", "other-out")
    slidemaps.export("other-out", threshold=0.7)
    Path("labels.csv").write_text("slide,label\nslides/a.svs,malignant\nbiopsy.svs,malignant\n")
    for name in ("a", "biopsy"):
        inputs.write_annotations(f"truth/{name}.geojson", inputs.TUMOR)


def prepare_small_slides(runner, request, slide_count=1):
    runner.default_models = [request.getfixturevalue("tiny_model")]
    inputs.write_annotated_slides(slide_count)


def prepare_walkthrough(runner, request):
    runner.default_models = [request.getfixturevalue("tiny_model")]
    inputs.write_study_slides()
    runner.user_actions["slidemaps view"] = lambda: inputs.write_annotations(
        "first/a.svs/corrections.geojson", inputs.TUMOR, inputs.STROMA
    )


def prepare_teaching(runner, request):
    prepare_small_slides(runner, request)
    slidemaps.run("slides", "out", model=runner.default_models, scheduler=runner.scheduler)
    features = (inputs.TUMOR, inputs.STROMA, inputs.NECROSIS)
    inputs.write_annotations("out/a.svs/corrections.geojson", *features)


def prepare_models(runner, request):
    prepare_small_slides(runner, request, slide_count=3)
    inputs.write_labeled_images("fields")


def prepare_encoders(runner, request):
    prepare_small_slides(runner, request)
    inputs.write_labeled_images("fields")
    inputs.write_encoder(Path("hub"))


def prepare_importing(runner, request):
    prepare_small_slides(runner, request)
    inputs.write_importable_models(Path("hub"))


def prepare_federation(runner, request):
    inputs.write_labeled_images("tiles")


# Each page's setup function, and output files that its examples must create.
PAGE_SETUPS = {
    "clusters.md": (prepare_small_slides, ["out/slides.csv"]),
    "encoders.md": (prepare_encoders, ["scores/metrics.json", "colon-maps/a.svs/report.html"]),
    "federation.md": (prepare_federation, ["simulated-model/card.json", "york-model/card.json"]),
    "importing.md": (prepare_importing, ["mine/card.json", "wsinfer-maps/a.svs/report.html"]),
    "models.md": (prepare_models, ["in-context/card.json", "predicted/tile-predictions.csv"]),
    "reports.md": (copy_readme_results, ["a.pdf", "a.svg", "annotated.pdf"]),
    "results.md": (
        copy_readme_results,
        ["out/a.svs/embeddings-breast-resnet18.h5", "out/features_breast-resnet18/pt_files/a.pt"],
    ),
    "slides.md": (prepare_small_slides, ["check/info.csv"]),
    "teaching.md": (prepare_teaching, ["ours-private/marks.csv", "better/a.svs/report.html"]),
    "validation.md": (prepare_validation, ["validated/differences/a.svs.png"]),
    "viewing.md": (prepare_viewing, ["review/key.csv", "review/scores.json"]),
    "walkthrough.md": (prepare_walkthrough, ["first/patients.csv", "validated/table.csv"]),
}
MANUAL_PAGES = [page for page in PAGES if page != README and read_code_blocks(page)]


def get_page_name(page):
    return page.name


def test_readme_examples_map_the_demo_slide(readme_directory):
    [demo] = slidemaps.open_results(readme_directory / "slidemaps-demo")
    results = slidemaps.open_results(readme_directory / "out")
    assert results.table.status.tolist() == ["done", "done"]
    assert demo.summary["malignant_mm2"] > 0 and results["a.svs"].summary["malignant_mm2"] > 0


@pytest.mark.parametrize("page", MANUAL_PAGES, ids=get_page_name)
def test_manual_examples_succeed(page, runner, request, capsys):
    prepare_inputs, expected_files = PAGE_SETUPS.get(page.name, (None, []))
    if prepare_inputs:
        prepare_inputs(runner, request)
    runner.run_page(page)
    assert [name for name in expected_files if not Path(name).is_file()] == []
    assert re.findall(r"^warning: .*column.*", capsys.readouterr().err, re.MULTILINE) == []


def test_every_page_setup_is_used():
    assert PAGE_SETUPS.keys() <= set(map(get_page_name, MANUAL_PAGES))


def test_example_cluster_config_is_valid(tmp_path):
    [block] = [block for block in read_code_blocks(ROOT / "docs/clusters.md") if block.file_name]
    (tmp_path / block.file_name).write_text(block.code)
    assert read_config(tmp_path / block.file_name).cores == 8


def test_every_option_in_the_manual_exists(capsys):
    texts = [build_app().generate_docs(), *(page.read_text("utf-8") for page in PAGES)]
    for name in COMMANDS:
        build_app().help_print(name.split())
    known = {"--help", "--verbose", *re.findall(OPTION, capsys.readouterr().out)}
    documented = set(re.findall(OPTION, "\n".join(texts)))
    assert documented - known - set().union(*OTHER_PROGRAMS_OPTIONS.values()) == set()


def test_api_reference_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert sorted(re.findall(r"^::: slidemaps\.(\w+)", text, re.M)) == sorted(slidemaps.__all__)


def test_navigation_and_index_list_every_page():
    navigation = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    expected = {page.name for page in PAGES if page != README}
    for text in (str(navigation), "index.md " + (ROOT / "docs/index.md").read_text("utf-8")):
        assert set(re.findall(r"[\w-]+\.md", text)) == expected


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=get_page_name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in read_heading_anchors(target), (name, anchor)
