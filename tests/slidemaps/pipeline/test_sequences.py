"""A stateful property test: random sequences of commands, input changes, kills and data loss.

After a command, the outputs equal those of a fresh run on the current inputs, or the command has
refused and left them unchanged. SLIDEMAPS_TEST_SEQUENCES sets the number of seeded sequences.
"""

import logging
import os
import random
import shutil

import pandas as pd
import pytest

import slidemaps
from slidemaps.pipeline import tasks
from slidemaps.pipeline.workspace import finish_interrupted_publications
from tests.support import slides
from tests.support.corruption import CORRUPTIONS
from tests.support.inline_workers import InlineWorkers, kill_before_rename
from tests.support.outputs import hash_outputs

SEQUENCE_COUNT = int(os.environ.get("SLIDEMAPS_TEST_SEQUENCES", "2"))
MANIFEST_ROWS = [
    {"patient": "Smith-Jones", "site": "St Elsewhere", "born": "1961-02-03"},
    {"patient": "", "grade": "2"},
]
KILL_POINTS = [
    "checksums-1/plan.json", "checksums-1/0-1.json", "checksums-1/maps.json", "replaced",
    "out/a.svs", "spent", "out/a.svs/summary.json", "out/slides.csv",
]  # fmt: skip


def write_slide(path, version):
    """Write a slide of two blocks, both of which differ between the versions."""
    pixels = slides.paint_box(slides.make_background(2304, 192), (0, 0, 2304, 96))
    for left in [(96, 2016), (480, 2112)][version]:
        slides.paint_box(pixels, (left, 0, left + 192, 96), slides.PURPLE)
    return slides.write_svs_slide(path, pixels)


def hash_current_outputs(output_directory):
    """Hash the outputs, without the backups of files that may have been edited."""
    hashes = hash_outputs(output_directory)
    return {name: digest for name, digest in hashes.items() if ".kept" not in name}


class Study:
    """The inputs, which are shared by all sequences, and the results of fresh runs on them."""

    def __init__(self, directory, models):
        self.directory, self.models, self.slide = directory, models, directory / "a.svs"
        self.contents = [write_slide(self.slide, version).read_bytes() for version in (0, 1)]
        self._fresh_hashes = {}

    def run(self, output_directory, row, **options):
        manifest = pd.DataFrame([{"slide": self.slide, **MANIFEST_ROWS[row]}])
        return slidemaps.run(
            manifest, output_directory, model=self.models, device="cpu", progress=False, **options
        )[0]

    def hash_fresh_run(self, version, row, threshold):
        if (key := (version, row, threshold)) not in self._fresh_hashes:
            directory = self.directory / f"fresh-{len(self._fresh_hashes)}"
            assert self.slide.read_bytes() == self.contents[version]
            assert self.run(directory, row, threshold=threshold).status == "done"
            self._fresh_hashes[key] = hash_current_outputs(directory)
        return self._fresh_hashes[key]


class Sequence:
    """An output directory, and a model of the state that it should be in."""

    def __init__(self, study, workers, output_directory, seed):
        self.study, self.workers, self.output_directory = study, workers, output_directory
        self.rng, self.result_directory = random.Random(seed), output_directory / "a.svs"
        self.version, self.row, self.threshold = 0, 0, 0.5
        self.mapped_version, self.mapped_row, self.has_damaged_scores = None, None, False
        self.set_slide(0)

    def set_slide(self, version):
        self.study.slide.write_bytes(self.study.contents[version])
        self.version = version

    def run(self, overwrite=False):
        threshold = self.rng.choice([None, 0.5])
        before = self.hash_result()
        result = self.study.run(
            self.output_directory, self.row, threshold=threshold, overwrite=overwrite
        )
        if self.mapped_version not in (None, self.version) and not overwrite:
            assert "another slide" in result.error and self.hash_result() == before
            self.run(overwrite=True)
            return
        assert result.status == "done", result.error
        self.threshold, self.has_damaged_scores = threshold or self.threshold, False
        self.mapped_version, self.mapped_row = self.version, self.row
        self.assert_fresh()

    def export(self):
        before = self.hash_result()
        [result] = slidemaps.export(self.output_directory, threshold=0.999)
        if self.has_damaged_scores:
            assert "tiles.zarr is" in result.error and self.hash_result() == before
        else:
            assert result.status == "done", result.error
            self.threshold = 0.999
            self.assert_fresh()

    def hash_result(self):
        finish_interrupted_publications(self.output_directory)
        return hash_outputs(self.result_directory)

    def assert_fresh(self):
        expected = self.study.hash_fresh_run(self.version, self.mapped_row, self.threshold)
        assert hash_current_outputs(self.output_directory) == expected
        if self.mapped_row == 1:
            for path in filter(os.path.isfile, self.output_directory.rglob("*")):
                if ".kept" not in path.name:
                    content = path.read_bytes()
                    assert not any(cell.encode() in content for cell in MANIFEST_ROWS[0].values())

    def edit_manifest(self):
        self.row = 1 - self.row
        self.run()

    def replace_slide(self):
        self.set_slide(1 - self.version)
        self.run()

    def corrupt_store(self):
        store = self.rng.choice(["tiles.zarr", "tiles.zarr", "maps.zarr"])
        paths = sorted(filter(os.path.isfile, (self.result_directory / store).rglob("*")))
        path = self.rng.choice(paths)
        content = path.read_bytes()
        self.rng.choice([os.unlink, os.unlink, *CORRUPTIONS])(path)
        is_damaged = not path.exists() or path.read_bytes() != content
        self.has_damaged_scores = is_damaged and store == "tiles.zarr"
        self.export()
        self.run()

    def delete_output(self):
        paths = sorted(p for p in self.result_directory.glob("[!.]*") if ".kept" not in p.name)
        path = self.rng.choice([*paths, self.output_directory / "slides.csv"])
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.has_damaged_scores = path.name == "tiles.zarr"
        self.rng.choice([self.export, self.run])()
        self.run()

    def kill_export(self):
        with kill_before_rename(self.output_directory, self.rng.choice(KILL_POINTS[2:])):
            slidemaps.export(self.output_directory, threshold=0.999)
        self.export()

    def kill_manifest_change(self):
        with kill_before_rename(self.output_directory, self.rng.choice(KILL_POINTS[2:])):
            self.study.run(self.output_directory, 1 - self.row)
        self.run()

    def kill_run(self):
        """Kill a run on the other slide, and then change the inputs or not."""
        self.set_slide(1 - self.version)
        with kill_before_rename(self.output_directory, self.rng.choice(KILL_POINTS)):
            self.study.run(self.output_directory, self.rng.randrange(2), overwrite=True)
        self.set_slide(self.rng.randrange(2))
        self.run(overwrite=True)

    def replace_slide_during_run(self):
        """Score one block from the other slide, and restore the slide during or after the run."""
        self.set_slide(version := 1 - self.version)
        restore_before = self.rng.choice(["finish_slide", None])

        def swap_slide(task_name):
            if task_name == "score_block" and self.workers.task_names.count(task_name) == 2:
                self.set_slide(1 - version)
                tasks._thread_state.key = None  # as on a worker that has not opened the slide yet
            elif task_name == restore_before and self.version != version:
                self.set_slide(version)

        self.workers.task_names, self.workers.before_task = [], swap_slide
        result = self.study.run(self.output_directory, self.row, overwrite=True)
        self.workers.before_task = lambda task_name: None
        assert result.status == ("done" if restore_before else "failed"), result.error
        self.set_slide(version)
        self.run(overwrite=True)


@pytest.fixture(scope="module")
def study(tmp_path_factory, model_pair):
    return Study(tmp_path_factory.mktemp("study"), model_pair)


@pytest.mark.parametrize("seed", range(SEQUENCE_COUNT))
def test_outputs_equal_fresh_run_after_every_step(study, tmp_path, monkeypatch, seed):
    sequence = Sequence(study, InlineWorkers().install(monkeypatch), tmp_path / "out", seed)
    steps = [
        sequence.export, sequence.edit_manifest, sequence.replace_slide, sequence.corrupt_store,
        sequence.delete_output, sequence.kill_export, sequence.kill_run,
        sequence.kill_manifest_change, sequence.replace_slide_during_run,
    ]  # fmt: skip
    sequence.run()
    for step in sequence.rng.sample(steps, len(steps)):
        logging.getLogger(__name__).warning(
            step.__name__
        )  # pytest shows the steps of a failed sequence
        step()
