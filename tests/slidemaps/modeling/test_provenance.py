from pathlib import Path

from models.bundle.loader import Bundle
from models.data.datasets import LabeledImage
from slidemaps.modeling.provenance import (
    PROVENANCE_FILE,
    TrainingProvenance,
    TrainingRecord,
    read_training_records,
)
from tests.support.bundles import make_card


def test_slide_fingerprints_match_across_accounts(tmp_path, monkeypatch, caplog):
    training_fingerprint, other_fingerprint = f"100:{'a' * 64}", f"100:{'b' * 64}"
    record = TrainingProvenance(
        trainings=[TrainingRecord.from_slides({training_fingerprint: "train"})]
    )
    (tmp_path / PROVENANCE_FILE).parent.mkdir()
    (tmp_path / PROVENANCE_FILE).write_text(record.model_dump_json())
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another-account"))

    [training] = read_training_records(Bundle(tmp_path, make_card("test_vit")))
    slides = [
        LabeledImage(Path(), "", slide="a", slide_fingerprint=fingerprint)
        for fingerprint in (training_fingerprint, other_fingerprint)
    ]
    assert [training.get_split(slide) for slide in slides] == ["train", None]
    assert not caplog.records
