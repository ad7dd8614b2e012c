"""Run all evaluations, print them, and save WORK/bundled/figures.json for the model cards."""

import json

from benchmarks.bundled import images, robustness, slides
from benchmarks.harness import get_directories, print_table
from models.bundle.loader import find_bundles

EVALUATIONS = (
    images.evaluate_bach,
    images.evaluate_patch_camelyon,
    images.evaluate_ood_images,
    slides.evaluate_breast_core,
    slides.evaluate_benign_biopsies,
    robustness.measure_area_ratios,
    robustness.measure_grad_cam_stability,
    robustness.evaluate_mosaics,
)

if __name__ == "__main__":
    models, metrics = [bundle.directory for bundle in find_bundles(None)], {}
    for measure in EVALUATIONS:
        results = measure(models)
        print_table(["figure", "value (95% interval)"], results.items())
        metrics |= {name: metric._asdict() for name, metric in results.items()}
    (get_directories()[1] / "bundled/figures.json").write_text(
        json.dumps(metrics), encoding="utf-8"
    )
