import sys

import pytest

import slidemaps


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("h5py", lambda output_directory: slidemaps.export(output_directory, embeddings=True)),
        (
            "sklearn",
            lambda output_directory: slidemaps.train(
                output_directory, output_directory / "model", encoder="dinov2-small"
            ),
        ),
    ],
)
def test_missing_extra_fails_before_any_work(module, call, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(slidemaps.ModelError, match=r"\[encoders\] extra"):
        call(tmp_path)
    assert not list(tmp_path.iterdir())
