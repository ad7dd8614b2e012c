"""A URL in place of a path is rejected, and its credentials are not shown."""

import importlib
import inspect
from pathlib import Path

import pytest

import slidemaps
from slidemaps import ModelError, SlideError
from slidemaps.commands import COMMANDS
from slidemaps.errors import UsageError
from slidemaps.pipeline.inputs import find_inputs

URL = "s3://key:SECRET@bucket/x?signature=SECRET"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_rejects_url_as_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    module_name, function_name = COMMANDS[name]
    function = getattr(importlib.import_module(f"slidemaps.commands.{module_name}"), function_name)
    parameters = inspect.signature(function).parameters
    required = {
        key: "a"
        for key, parameter in parameters.items()
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
    }
    for key in {next(iter(parameters)), "out"} & parameters.keys():
        with pytest.raises(UsageError, match=r"^s3://bucket/x is a URL"):
            function(**required | {key: URL})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "url",
    [
        Path(URL),
        "https://user:SEC/RET@example.invalid/a.svs#SECRET",
        "https://user:SEC?RET@example.invalid/a.svs",
        "https://example.invalid/a.svs?user=a@b&token=SECRET",
        "simplecache::gs://bucket/a.svs;SECRET",
    ],
)
def test_error_omits_credentials(url):
    for read in (slidemaps.open_results, lambda url: find_inputs([url])):
        with pytest.raises(SlideError, match="is a URL") as error:
            read(url)
        assert "SEC" not in str(error.value) and "RET" not in str(error.value)


def test_url_in_manifest_is_rejected(tmp_path):
    (tmp_path / "m.csv").write_text(f"slide\nC:/scans/a:b.svs\n{URL}")
    with pytest.raises(ModelError, match=r"line 3: the slide s3://bucket/x is a URL"):
        find_inputs(tmp_path / "m.csv")
