import os
import shlex
import subprocess
import sys
import typing

import pytest

import slidemaps
from models.training.config import CentralConfig, FederatedConfig
from slidemaps.cli import build_app
from tests.support import slides
from tests.support.outputs import build_model_options, run_cli


@pytest.mark.parametrize(
    ("write", "cause", "remedy"),
    [
        (lambda path: None, "does not exist", "check the path"),
        (lambda path: path.write_text("notes"), "is not a slide", "give an SVS"),
        (
            lambda path: slides.write_svs_slide(path, mpp=None),
            "does not state its pixel size",
            "--mpp",
        ),
    ],
)
def test_error_is_one_line_with_file_and_remedy(
    model_pair, scheduler, tmp_path, write, cause, remedy
):
    write(tmp_path / "a.svs")
    process = run_cli(
        "run",
        "a.svs",
        "-o",
        "out",
        *build_model_options(model_pair),
        "--scheduler",
        scheduler,
        cwd=tmp_path,
    )
    [line] = process.stderr.splitlines()
    assert process.returncode == 1 and f"a.svs {cause}" in line and remedy in line


@pytest.mark.parametrize(
    "options",
    ["--overlap 0.9", "--threshold 50", "--threshold nan", "--shard 3/2", "--device tpu", "--mpp 0",
     "--workers 0", "--workers x", "--nonsense",
     "--scheduler x --cluster slurm", "--cluster-config c.toml"],
)  # fmt: skip
def test_usage_error_exits_2_without_output(tmp_path, options):
    process = run_cli(
        "run", slides.write_svs_slide(tmp_path / "a.svs"), "-o", tmp_path / "out", *options.split()
    )
    assert process.returncode == 2 and options.split()[0] in process.stderr
    assert not (tmp_path / "out").exists()


def parse_command_line(line):
    function, bound_arguments, _ = build_app().parse_args(shlex.split(line), exit_on_error=False)
    return function.__name__, bound_arguments.arguments | bound_arguments.arguments.pop(
        "settings", {}
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("run -o out --model m a.svs '[1]' --model n --shard 1/2 --overwrite",
         {"inputs": ["a.svs", "[1]"], "model": ["m", "n"], "shard": "1/2", "overwrite": True}),
        ("train d -o 007 --malignant 1 '[x]' --no-augment --malignant b --from-imagenet --seed 3",
         {"out": "007", "malignant": ["1", "[x]", "b"], "augment": False, "from_scratch": False}),
        ("models import w --out=b --classes n t --mean 0.5 0.4 0.3 --tissue 'a, b'",
         {"classes": ["n", "t"], "mean": [0.5, 0.4, 0.3], "tissue": "a, b"}),
        ("federate keys -o k --address h:1 --sites a b", {"sites": ["a", "b"]}),
        ("predict a b -o p --no-pictures", {"images": ["a", "b"], "pictures": False}),
        ("review score r a.json b.json", {"review": "r", "answers": ["a.json", "b.json"]}),
        ("evaluate default d -o e --split all", {"model": "default", "data": "d", "split": "all"}),
        ("export out --min-region-mm2 0.05", {"out": "out", "min_region_mm2": 0.05}),
    ],
)  # fmt: skip
def test_parser_preserves_argument_values(line, expected):
    _, bound_arguments = parse_command_line(line)
    actual = {
        name: list(v) if isinstance(v := bound_arguments[name], tuple) else v for name in expected
    }
    assert actual == expected


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("train", CentralConfig),
        ("federate_simulate", FederatedConfig),
        ("federate_serve", FederatedConfig),
    ],
)
def test_training_options_match_config_fields(name, kind):
    [settings_type] = typing.get_args(getattr(slidemaps, name).__annotations__["settings"])
    assert {"seed", "augment"} < settings_type.__annotations__.keys() <= kind.model_fields.keys()


def test_training_rejects_other_configs_setting(tmp_path):
    for train, setting in ((slidemaps.train, "rounds"), (slidemaps.federate_simulate, "epochs")):
        with pytest.raises(slidemaps.ModelError, match=f"{setting}: Extra"):
            train(tmp_path, tmp_path / "model", **{setting: 1})


def test_python_api_validates_option_ranges(tmp_path):
    for options in ({"overlap": 0.9}, {"precision": "int4"}, {"cluster": "condor"}):
        with pytest.raises(slidemaps.SlideError, match=f"--{min(options)} must be"):
            slidemaps.run("a.svs", tmp_path, **options)


def test_help_skips_heavy_imports():
    script = (
        "import sys, slidemaps.cli; print(slidemaps.cli.main(['--help']), "
        "slidemaps.cli.main(['train', '--help']), {'numpy', 'pydantic'} & sys.modules.keys())"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert stdout.endswith("0 0 set()\n") and "Research use only" in " ".join(stdout.split())


@pytest.mark.slow
def test_demo_runs_offline_despite_user_models_py(tmp_path):
    (tmp_path / "models.py").write_text("raise SystemExit('a user file was imported')")
    process = run_cli("demo", cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert process.returncode == 0 and "synthetic" in process.stderr, process.stderr
    assert "Warning" not in process.stderr and "Traceback" not in process.stderr
    [result] = slidemaps.open_results(tmp_path / "slidemaps-demo")
    assert 0.03 < result.summary["malignant_fraction"] < 0.4

    shadowed = subprocess.run(
        [sys.executable, "-c", "import slidemaps"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "models.py shadows the 'models' package" in shadowed.stderr


def test_script_needs_no_main_guard(model_pair, tmp_path):
    slides.write_svs_slide(tmp_path / "a.svs")
    call = f"slidemaps.run('a.svs', 'out', model={str(model_pair[0])!r}, workers=1)"
    (tmp_path / "script.py").write_text(f"import slidemaps\nprint({call})")
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (process.stdout, process.stderr) == ("<Results: 1 slides, 1 done>\n", "")
