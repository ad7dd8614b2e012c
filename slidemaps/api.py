"""`Results` and `SlideResult`: the Python API for stored results. Files are read on first access.

Their HTML representations for notebooks escape all user-supplied text.
"""

import base64
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from models.errors import format_list
from models.tables import ESCAPED_FORMULA
from slidemaps.errors import UsageError, describe_value
from slidemaps.output_directory import PathLike, to_path
from slidemaps.results import layout, messages
from slidemaps.results.cohort import build_patient_rows, build_slide_rows, describe_mixed_settings
from slidemaps.results.summary import Outcome, Summary
from wsi.errors import SlideError
from wsi.geometry import PointPx

if TYPE_CHECKING:
    import dask.array
    import pandas as pd
    from matplotlib.figure import Figure

    from slidemaps.results.label_map import Region

_MAX_ROWS = 30

_NOTEBOOK_COLUMNS = [
    "slide", "patient", "status", "slide_call", "slide_score", "scored_mm2", "malignant_mm2",
    "malignant_fraction", "largest_malignant_mm", "pieces", "malignant_pieces", "outside_roi_mm2",
    "error",
]  # fmt: skip


def format_paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def format_image(png_path: Path) -> str:
    data_url = "data:image/png;base64," + base64.b64encode(png_path.read_bytes()).decode()
    return f'<img src="{data_url}" alt="The slide and its maps" style="max-width: 100%">'


def format_table(table: "pd.DataFrame", notes: Iterable[str] = ()) -> str:
    visible = table.dropna(axis="columns", how="all").fillna(float("nan"))
    html = visible.to_html(index=False, na_rep="", max_rows=_MAX_ROWS, float_format="{:.3f}".format)
    return html + "".join(map(format_paragraph, notes))


class SlideNotFoundError(SlideError, KeyError, IndexError):
    """Raised when `Results` is indexed with an unknown name or an index out of range."""

    __str__ = SlideError.__str__  # KeyError.__str__ would quote the message


class SlideResult:
    """The results of one slide, as obtained from `Results`.

    If the slide failed, every member other than the attributes below raises `SlideError` with the
    cause. All coordinates are level-0 pixels from the slide's origin.

    Attributes:
        name: The slide's name, which is its directory relative to the output directory.
        status: `"done"`, `"partial"` if some tiles could not be decoded, or `"failed"`.
        error: The cause of a partial or failed status, otherwise None.
        directory: The directory that holds the slide's result files.
        outcome: The parsed summary.json. For a failed slide it has no metrics.
    """

    def __init__(self, directory: Path, outcome: Outcome, name: str | None = None) -> None:
        self.directory, self.outcome, self.name = directory, outcome, name or outcome.slide
        self.status: str = outcome.status
        self.error = outcome.error

    def __repr__(self) -> str:
        return f"<SlideResult {self.name!r}: {self.status}>"

    def _repr_html_(self) -> str:
        if not isinstance(self.outcome, Summary):
            return format_paragraph(f"{self.name} failed: {self.error}")
        if (overview := self.directory / layout.OVERVIEW).is_file():
            return format_image(overview)
        return format_paragraph(f"{self.name}: {messages.format_headline(self.outcome)}")

    @property
    def finished_summary(self) -> Summary:
        """The parsed summary.json. Raises `SlideError` if the slide failed."""
        if not isinstance(self.outcome, Summary):
            raise SlideError(f"{self.name} has no results: {self.error}")
        return self.outcome

    def _get_path(self, name: str) -> Path:
        _ = self.finished_summary  # raises if the slide failed
        return self.directory / name

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        return self.finished_summary.to_dict()

    @cached_property
    def tiles(self) -> "pd.DataFrame":
        """One row per tissue tile, as in tiles.csv.

        Raises:
            SlideError: If tiles.csv was truncated, or rows were added or removed.
        """
        import pandas as pd

        text_columns = dict.fromkeys(("status", "label", "class", "certainty"), "str")
        path = self._get_path(layout.TILE_TABLE)
        table = pd.read_csv(path, dtype=text_columns, keep_default_na=False, na_values="")
        if len(table) != (tile_count := sum(self.finished_summary.tiles.values())):
            raise SlideError(
                f"{path} has {len(table)} rows for {tile_count} tiles; `slidemaps export` writes "
                "it again"
            )
        return table

    @cached_property
    def parts(self) -> "pd.DataFrame":
        """One row per tissue fragment and per annotated region, as in parts.csv.

        Raises:
            SlideError: If the results are in format 1, which has no tissue mask.
        """
        import pandas as pd

        if self.finished_summary.pieces is None:
            raise SlideError(
                f"{self.name} has no parts, since results of format 1 keep no tissue mask; run it "
                "again with overwrite=True"
            )
        text_columns = ["kind", "name", "annotation_class"]
        path, dtypes = self._get_path(layout.PARTS), dict.fromkeys(text_columns, "str")
        table = pd.read_csv(path, dtype=dtypes, keep_default_na=False, na_values="")
        for column in text_columns:
            table[column] = table[column].str.replace(ESCAPED_FORMULA, "", regex=True)
        return table

    @property
    def malignant_regions(self) -> "list[Region]":
        """The regions labelled malignant, largest first."""
        return [region for region in self.regions if region.label == "malignant"]

    @property
    def benign_regions(self) -> "list[Region]":
        """The regions labelled benign, largest first."""
        return [region for region in self.regions if region.label == "benign"]

    @cached_property
    def regions(self) -> "list[Region]":
        """The regions of both labels, largest first.

        Raises:
            SlideError: If regions.geojson was edited and can no longer be parsed.
        """
        return [region for region in self._all_regions if region.class_name is None]

    @cached_property
    def class_regions(self) -> "list[Region]":
        """The regions of each class, largest first. Empty unless there are over two classes."""
        return [region for region in self._all_regions if region.class_name is not None]

    @cached_property
    def _all_regions(self) -> "list[Region]":
        from slidemaps.results.label_map import read_regions

        path = self._get_path(layout.REGIONS)
        try:
            return read_regions(
                path, PointPx(*self.finished_summary.provenance.slide.qupath_origin_px)
            )
        except (LookupError, TypeError, ValueError) as error:
            raise SlideError(
                f"{path} was changed; `slidemaps export` makes it again, and keeps yours beside it"
            ) from error

    def maps(self, level: int = 0) -> "dict[str, dask.array.Array]":
        """Open the slide's maps as lazy arrays.

        Args:
            level: The pyramid level. Level 0 is the finest, and each level halves the resolution.

        Returns:
            A (y, x) dask array for each channel and label image of maps.zarr. Each is keyed by its
            stored name, such as `"gradcam MODEL"` or `"prediction"`, and also by its layer in
            `plot`, such as `"gradcam"` or `"labels"`. Channels are NaN where no tile was scored.
            `"attribution"` is signed, and its mean over a tile is the models' mean log-odds.

        Raises:
            SlideError: If the slide failed, or `level` does not exist.
        """
        import dask.array

        from slidemaps.results.map_store import MapStore

        store = MapStore(self._get_path(layout.MAPS))
        if not 0 <= level < store.level_count:
            raise SlideError(
                f"the maps of {self.name} have levels 0 to {store.level_count - 1}, not {level}"
            )
        channels = dask.array.from_zarr(store.get_level(level))
        labels = {
            Path(i).name: dask.array.from_zarr(store.get_level(level, i))
            for i in store.label_images
        }
        arrays = {name: channels[index] for index, name in enumerate(store.channels)} | labels
        return arrays | {layer: arrays[name] for layer, name in store.get_layer_aliases().items()}

    def plot(
        self,
        layers: Sequence[str] = (),
        *,
        box: Sequence[float] | None = None,
        region: int | None = None,
        width_mm: float = 180,
        dpi: int = 300,
        columns: int | None = None,
        slides: PathLike | None = None,
    ) -> "Figure":
        """Draw the figure that `slidemaps.figure` would save.

        Args:
            layers: One name per panel: slide, labels, certainty, classes, attribution,
                attribution_class_NAME, probability, gradcam, rollout or siou. Join names with `+`
                to overlay them; `+numbers` numbers the regions. By default, the slide, the labels
                and the heatmaps.
            box: The x, y, width and height to show, in level-0 pixels. By default, all tissue.
            region: The malignant region to show instead of `box`; 1 is the largest.
            width_mm: The printed width of the figure.
            dpi: The resolution of the histology.
            columns: The number of panels per row. By default, as many as fit.
            slides: The directory that holds the slide file, if it has moved.

        Returns:
            A matplotlib figure. Its first axes are the panels, in level-0 pixel coordinates.

        Raises:
            SlideError: If the slide failed, an argument is invalid, or `box` or `region` needs a
                slide file that is not found.
        """
        from slidemaps.exports.figure import FigureSettings, plot_slide

        summary = resolve_results(self)[0].finished_summary
        return plot_slide(
            self.directory,
            self.name,
            summary,
            FigureSettings(layers, box, region, width_mm, dpi, columns, slides),
        )

    def embeddings(self, model: str | int = 0) -> np.ndarray:
        """Read the embeddings of the scored tiles.

        Args:
            model: The name or index of one of the run's models.

        Returns:
            A float32 array of shape (tiles, features), in the order of the scored rows of `tiles`.

        Raises:
            SlideError: If the slide failed, `model` is unknown, or the results are in format 1.
        """
        from slidemaps.results.tile_store import open_tile_store

        store = open_tile_store(self._get_path(layout.TILE_STORE))
        store.require_embeddings(self.name)
        names = [record.name for record in store.record.models]
        if model not in (*names, *range(len(names))):
            raise SlideError(f"{self.name} was mapped by {', '.join(names)}, and not by {model!r}")
        model_index = names.index(model) if isinstance(model, str) else int(model)
        return store.gather_embeddings(model_index, *store.get_scored_indices()).astype(np.float32)

    def tile_images(self) -> "dask.array.Array":
        """Open the scored tiles as a lazy array, at the resolution that the model saw.

        Returns:
            A uint8 dask array of shape (tiles, height, width, 3), in the order of the scored rows
            of `tiles`.

        Raises:
            SlideError: If the slide failed, or its file is missing or has changed.
        """
        from slidemaps.results.source_slide import open_source_slide
        from slidemaps.results.tile_store import open_tile_store
        from tiling.grid import TileStatus

        store = open_tile_store(self._get_path(layout.TILE_STORE))
        open_source_slide(store, self.name).close()  # raises if the file is now another slide
        return store.record.source.to_dask_array(np.equal(store.read_status(), TileStatus.OK))


class Results:
    """The results of a batch, as returned by `run`, `export` and `open_results`.

    It supports `len`, iteration, and indexing by integer or by slide name. Each item is a
    `SlideResult`.
    """

    def __init__(self, slides: list[SlideResult]) -> None:
        self._slides = slides

    def __repr__(self) -> str:
        return (
            f"<Results: {len(self)} slides, {sum(slide.status == 'done' for slide in self)} done>"
        )

    def _repr_html_(self) -> str:
        warnings = describe_mixed_settings(slide.outcome for slide in self)
        return format_table(self.table.filter(_NOTEBOOK_COLUMNS), warnings)

    def __len__(self) -> int:
        return len(self._slides)

    def __iter__(self) -> Iterator[SlideResult]:
        return iter(self._slides)

    def __getitem__(self, key: int | str) -> SlideResult:
        """Return one slide's results.

        Args:
            key: The slide's index or name.

        Raises:
            SlideError: If there is no such slide, in which case the error is also a `KeyError`
                and an `IndexError`, or if `key` has another type.
        """
        try:
            if isinstance(key, str):
                return {slide.name: slide for slide in self}[key]
            return self._slides[key]
        except LookupError:
            names = format_list([slide.name for slide in self])
            raise SlideNotFoundError(f"there is no slide {key!r} among {names}") from None
        except TypeError:
            raise UsageError(
                f"a slide's key must be its name or index, not {describe_value(key)}"
            ) from None

    @property
    def all_done(self) -> bool:
        """Whether every slide has the status `"done"`."""
        return all(slide.status == "done" for slide in self)

    @property
    def table(self) -> "pd.DataFrame":
        """One row per slide, as in slides.csv."""
        import pandas as pd

        columns, rows = build_slide_rows({slide.name: slide.outcome for slide in self})
        return pd.DataFrame(rows, columns=columns)

    @property
    def patients(self) -> "pd.DataFrame":
        """One row per patient, as in patients.csv."""
        import pandas as pd

        columns, rows = build_patient_rows({slide.name: slide.outcome for slide in self})
        return pd.DataFrame(rows, columns=columns)

    @property
    def parts(self) -> "pd.DataFrame":
        """The parts.csv rows of all slides that did not fail, with `slide` and `patient` columns.

        Raises:
            SlideError: If every slide failed, or a slide's results are in format 1.
        """
        import pandas as pd

        tables = [
            slide.parts.assign(slide=slide.name, patient=slide.outcome.patient)
            for slide in self
            if slide.status != "failed"
        ]
        if not tables:
            raise SlideError("none of these slides has results")
        table = pd.concat(tables, ignore_index=True).astype({"patient": "str"})
        return table[["slide", "patient", *table.columns.drop(["slide", "patient"])]]


def resolve_results(source: "PathLike | Results | SlideResult") -> Results:
    """Convert a path or a result object to `Results` that reflect the files' current state."""
    if isinstance(source, SlideResult):
        source = Results([source])
    if not isinstance(source, Results):
        return open_results(source)
    # Reload the summaries, which an export may have changed.
    return Results(
        [
            SlideResult(
                s.directory, layout.read_slide_outcome(s.directory.parent, s.directory.name), s.name
            )
            if s.status != "failed"
            else s
            for s in source
        ]
    )


def open_results(out: PathLike) -> Results:
    """Open the results of previous runs.

    Args:
        out: An output directory, or one slide's directory in it.

    Returns:
        The results of every slide under `out`, including slides that failed.

    Raises:
        SlideError: If `out` holds no results.
    """
    root = to_path(out).absolute()
    if layout.is_slide_result(root):
        root, outcomes = root.parent, {root.name: layout.read_slide_outcome(root.parent, root.name)}
    else:
        outcomes = layout.read_cohort_outcomes(root) if root.is_dir() else {}
    if not outcomes:
        raise SlideError(f"{out} holds no results; pass the directory of `slidemaps run -o`")
    return Results([SlideResult(root / name, outcome, name) for name, outcome in outcomes.items()])
