"""ViT-B/16 at 256 px, the transformer of Fomina et al., fine-tuned for one epoch on BreakHis."""

from pathlib import Path

from benchmarks.harness import ensure_bundle, get_directories, run_slidemaps

OPTIONS = (
    "--arch vit-b-16 --tile-px 256 --tile-mpp 1 --epochs 1 --batch-size 16 --learning-rate 5e-5"
)


def train_vit_base() -> Path:
    work = get_directories()[1]
    return ensure_bundle(work / "vit-b-16", "train", work / "data/breakhis.csv", *OPTIONS.split())


if __name__ == "__main__":
    bundle, work = train_vit_base(), get_directories()[1]
    run_slidemaps(
        "evaluate", bundle, work / "data/breakhis.csv", "-o", bundle / "test", "--explain-tiles", 0
    )
