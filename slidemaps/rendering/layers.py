"""Overlay layers and their legends, resampled from map cells to the pixels of an image."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from explain.ensemble import CONFIDENT, Ensemble
from explain.methods.attribution import (
    ATTRIBUTION_DISPLAY_MAX,
    ATTRIBUTION_TITLE,
    ATTRIBUTION_UNIT,
    describe_attribution_limits,
    to_display_attribution,
)
from explain.methods.heatmaps import METHOD_TITLES
from models.bundle.probabilities import Floats
from slidemaps.rendering import styles
from slidemaps.rendering.styles import (
    BORDER_PX,
    SEAM_BLUR_TILES,
    Colormap,
    Style,
    blur_tile_seams,
    encode_data_url,
    paint_styles,
)
from slidemaps.results import messages
from slidemaps.results.label_map import CellArray, LabelMap
from slidemaps.results.map_store import (
    ATTRIBUTION,
    MALIGNANT,
    MapStore,
    assign_heatmap_layer_ids,
    get_attribution_channel,
    get_class_values,
)
from slidemaps.results.summary import Summary
from wsi.geometry import Pixels, SizePx

_HEATMAP_CAPTIONS = {
    "gradcam": "Where the network found evidence for “{}”.",
    "rollout": "Where the network looked, whatever it found. Drawn only in tissue called “{}”.",
}
HEATMAP_LIMIT_LABELS = ("none", "strong")
ATTRIBUTION_LIMIT_LABELS = (
    f"−{ATTRIBUTION_DISPLAY_MAX:g}",
    f"+{ATTRIBUTION_DISPLAY_MAX:g} {ATTRIBUTION_UNIT}",
)
_FINETUNED_ATTRIBUTION_NOTE = (
    "Each tile's mean follows your marks. The pattern within a tile is the base model's until you "
    "run the saved model."
)
_MALIGNANT_ONLY_NOTE = "Only in tissue called malignant"
_CLASS_OPACITY = 0.3

# Coarser pyramid levels average positive and negative Grad-CAM, which cancel. They are read
# only if a finer level would exceed this many cells.
_MAX_CELLS_READ = 2048**2


class CellViewport:
    """The window of a cell grid that an image covers. Coordinates are (x, y), in cells."""

    def __init__(
        self,
        corner: np.ndarray,
        cells_per_px: np.ndarray,
        size: np.ndarray,
        padding_cells: float = 0,
    ) -> None:
        margin = 2 + padding_cells + np.ceil(cells_per_px)
        low = np.maximum(0, np.floor(corner - margin)).astype(int)
        high = np.maximum(0, np.ceil(corner + cells_per_px * size + margin)).astype(int)
        self.window = np.s_[low[1] : high[1], low[0] : high[0]]
        self._first_center = corner - low + cells_per_px / 2  # the first pixel's centre
        self._cells_per_px, self._size = cells_per_px, size

    @property
    def _pixel_size_cells(self) -> tuple[int, int]:
        width, height = np.ceil(self._cells_per_px - 1e-6).astype(int).tolist()
        return width, height

    def pool_maximum(self, cells: np.ndarray) -> np.ndarray:
        """Apply a maximum filter whose kernel spans one image pixel."""
        if max(self._pixel_size_cells) < 2 or not cells.size:
            return cells
        return cv2.dilate(cells, np.ones(self._pixel_size_cells[::-1], np.uint8))

    def pool_mean(self, cells: np.ndarray) -> np.ndarray:
        """Apply a mean filter that spans about one image pixel. Its odd size keeps it centred."""
        size = [(side - 1) | 1 for side in self._pixel_size_cells]
        return cv2.blur(cells, size) if max(size) > 1 and cells.size else cells

    def resample(self, cells: np.ndarray, interpolation: int) -> np.ndarray:
        """Resample the cells of `window` to the image size, with 0 outside the grid."""
        if not cells.size:
            return np.zeros(self._size[::-1], cells.dtype)
        if interpolation == cv2.INTER_NEAREST:  # by index, which is exact at any zoom
            columns, rows = (
                np.floor(first + step * np.arange(count)).astype(int).clip(-1, length) + 1
                for first, step, count, length in zip(
                    self._first_center,
                    self._cells_per_px,
                    self._size,
                    cells.shape[::-1],
                    strict=True,
                )
            )
            return np.pad(cells, 1).take(rows, axis=0).take(columns, axis=1)
        transform = np.column_stack([np.diag(self._cells_per_px), self._first_center - 0.5])
        flags, size = interpolation | cv2.WARP_INVERSE_MAP, self._size.tolist()
        return cv2.warpAffine(cells, transform, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


@dataclass(frozen=True)
class Layer:
    id: str
    title: str
    caption: str
    styles: tuple[Style, ...] = ()  # of the cell categories; later ones are drawn on top
    class_styles: tuple[Style, ...] = ()
    colormap: Colormap | None = None
    limit_labels: tuple[str, str] = ("0", "1")
    legend_note: str = ""  # what a figure, which has no caption, must say about the colormap
    unmarked_style: Style | None = None  # the legend entry of tissue without an overlay
    channel: str | None = None  # the map store's channel that the layer shows, if any
    model: int | None = None  # for Grad-CAM or Rollout, the index of its model

    @property
    def is_attribution(self) -> bool:
        return self.colormap is styles.ATTRIBUTION_COLORMAP

    @property
    def legend_styles(self) -> list[Style]:
        """The styles in legend order."""
        unmarked = [self.unmarked_style] if self.unmarked_style else []
        scored = [style for style in self.styles[::-1] if style not in styles.UNSCORED]
        unscored = [style for style in self.styles if style in styles.UNSCORED]
        return [*self.class_styles, *scored, *unmarked, *unscored]

    def to_json(self) -> dict[str, Any]:
        return serialize_legend(self.legend_styles, self.colormap, self.limit_labels) | {
            "id": self.id,
            "title": self.title,
            "caption": self.caption,
            "followsTeaching": self.channel in (None, ATTRIBUTION),
        }


def describe_heatmap(method: str, label: str = "malignant") -> str:
    return _HEATMAP_CAPTIONS[method].format(label)


def describe_attribution(class_name: str | None = None) -> str:
    """Return the caption of the attribution for `class_name`, or for malignancy if it is None."""
    target, opposite = ("malignancy", "benign") if class_name is None else (f"“{class_name}”", "")
    return (
        f"What each spot adds to the {ATTRIBUTION_UNIT} of {target}: orange counts towards it, and "
        f"blue {f'towards {opposite}' if opposite else 'against it'}. Its mean over a tile is the "
        f"models' mean {ATTRIBUTION_UNIT} there."
    )


def get_attribution_title(class_name: str | None = None) -> str:
    return ATTRIBUTION_TITLE if class_name is None else f"{ATTRIBUTION_TITLE}: {class_name}"


def select_label_styles(ensemble: Ensemble) -> tuple[tuple[Style, ...], Style]:
    """Return the styles that mark scored tissue, and the legend entry of the unmarked rest."""
    confidence = ensemble.classify_confidence(np.zeros(1), np.zeros(1, bool), np.zeros(1, bool))
    if confidence.item() == CONFIDENT:
        return (styles.UNCERTAIN_BENIGN, *styles.LABEL_STYLES), styles.UNMARKED_CONFIDENT_BENIGN
    return styles.LABEL_STYLES, styles.UNMARKED_UNCERTAIN_BENIGN


def serialize_legend(
    legend_styles: Sequence[Style], colormap: Colormap | None, limit_labels: tuple[str, str]
) -> dict[str, Any]:
    """Serialize a legend for a web page, as text with small swatch images."""
    return {
        "keys": [
            {"name": style.name, "swatch": encode_data_url(styles.render_swatch(style), ".png")}
            for style in legend_styles
        ],
        "ramp": colormap
        and {
            "image": encode_data_url(colormap.colorbar, ".png"),
            "low": limit_labels[0],
            "high": limit_labels[1],
        },
    }


def build_layers(summary: Summary, label_map: LabelMap, channels: Collection[str]) -> list[Layer]:
    """List a slide's layers. Each marks unscored tissue, which would otherwise look benign.

    `channels` are those of the map store. A layer is omitted if its channel is not among them.
    """

    def filter_present(*candidates: Style) -> tuple[Style, ...]:
        return tuple(
            style for style in candidates if label_map.present_categories.intersection(style.filled)
        )

    record, unscored = label_map.record, filter_present(*styles.UNSCORED)
    # The legend lists these even if the slide has no such cells.
    required_styles = [styles.UNCERTAIN_BENIGN, styles.UNCERTAIN_MALIGNANT] + [
        styles.CONFIDENT_MALIGNANT
    ] * record.ensemble.can_be_confident
    marked_styles, unmarked_style = select_label_styles(record.ensemble)
    label_styles = tuple(
        style for style in marked_styles if style in required_styles or filter_present(style)
    )
    rule = f"{messages.format_label_rule(summary)} "
    if record.ensemble.can_be_confident:
        rule += "A call is sure at probabilities where 95% of the calls in validation were right."
    else:
        rule += "No malignant call counts as sure, since this model has not been shown reliable."
    layers = [
        Layer("labels", "Labels", rule, unscored + label_styles, unmarked_style=unmarked_style)
    ]
    if colors := record.class_colors:
        by_class = tuple(
            Style(name, color, (value,), _CLASS_OPACITY, "", (value,))
            for (name, color), value in zip(colors.items(), get_class_values(record), strict=True)
        )
        caption = "The likeliest class among those that fit the label."
        layers.append(Layer("classes", "Classes", caption, unscored, by_class))
    benign_styles = (*filter_present(styles.CONFIDENT_BENIGN), styles.UNCERTAIN_BENIGN)
    all_styles = tuple(dict.fromkeys(unscored + benign_styles + label_styles))
    caption = "The model's probability that the tissue is malignant."
    layers += [
        Layer("certainty", "Certainty", "The labels, with every call marked.", all_styles),
        _build_attribution_layer(label_map, None, unscored),
        Layer("probability", "Probability", caption, unscored, colormap=styles.HEATMAP_COLORMAP),
        *_build_model_layers(summary, label_map, unscored),
        *(_build_attribution_layer(label_map, name, unscored) for name in record.mapped_classes),
    ]
    return [layer for layer in layers if layer.channel is None or layer.channel in channels]


def _build_attribution_layer(
    label_map: LabelMap, class_name: str | None, unscored: tuple[Style, ...]
) -> Layer:
    sentences = [
        describe_attribution(class_name),
        *describe_attribution_limits(label_map.record.models),
    ]
    if class_name is None and label_map.attribution_shift is not None:
        sentences.append(_FINETUNED_ATTRIBUTION_NOTE)
    return Layer(
        id=(channel := get_attribution_channel(class_name)),
        title=get_attribution_title(class_name),
        caption=" ".join(sentences),
        styles=unscored,
        colormap=styles.ATTRIBUTION_COLORMAP,
        limit_labels=ATTRIBUTION_LIMIT_LABELS,
        legend_note="− benign, + malignant" if class_name is None else "− against, + for the class",
        channel=channel,
    )


def _build_model_layers(
    summary: Summary, label_map: LabelMap, unscored: tuple[Style, ...]
) -> list[Layer]:
    """List each model's Grad-CAM or Rollout, and their sIoU."""
    layers, explained = [], label_map.record.ensemble.heatmap_indices
    layer_ids = assign_heatmap_layer_ids(
        [label_map.record.models[i].heatmap.method for i in explained]
    )
    for index, layer_id in zip(explained, layer_ids, strict=True):
        model = label_map.record.models[index]
        suffix = layer_id.removeprefix(method := model.heatmap.method)
        layers.append(
            Layer(
                id=layer_id,
                title=f"{METHOD_TITLES[method]} {suffix}".strip(),
                caption=f"{describe_heatmap(method)} From {model.name}, "
                "on one scale for all slides.",
                styles=unscored,
                colormap=styles.HEATMAP_COLORMAP,
                limit_labels=HEATMAP_LIMIT_LABELS,
                legend_note=_MALIGNANT_ONLY_NOTE if method == "rollout" else "",
                channel=model.channel,
                model=index,
            )
        )
    if summary.siou:
        titles = " and ".join(layer.title for layer in layers[:2])
        caption = f"How far {titles} overlap, in tissue called malignant."
        if (chance := summary.siou.malignant.chance) is not None:
            caption += f" Unrelated heatmaps reach {chance:.2f} there by chance."
        layers.append(
            Layer(
                id="siou",
                title="sIoU",
                caption=caption,
                styles=unscored,
                colormap=styles.SIOU_COLORMAP,
                legend_note=_MALIGNANT_ONLY_NOTE,
                channel="siou",
            )
        )
    return layers


class Overlay:
    """Renders layers for `box_px`, in level-0 pixels. Adjacent boxes join seamlessly."""

    def __init__(
        self, label_map: LabelMap, maps: MapStore | None, box_px: Sequence[float], size: SizePx
    ) -> None:
        """`maps` may be None unless a layer with a `channel` is rendered."""
        self._label_map, self._optional_maps, self._size = label_map, maps, size
        self._corner_px, extent_px = np.reshape(box_px, (2, 2))
        self._slide_px_per_px = extent_px / size

    def render_layer(self, layer: Layer) -> Pixels:
        """Return the layer as RGBA, to composite over the slide."""
        foreground = self._paint_styles(self._label_map.categories, layer.styles)
        if (fill := self._render_fill(layer)) is None:
            return foreground
        return np.asarray(cv2.copyTo(foreground, cv2.extractChannel(foreground, 3), fill), np.uint8)

    def _render_fill(self, layer: Layer) -> Pixels | None:
        """Return the class colours or colormap drawn under the layer's styles, if any."""
        if layer.class_styles and self._label_map.classes is not None:
            return self._paint_styles(self._label_map.classes, layer.class_styles)
        return self.render_colormap(layer)

    def render_colormap(self, layer: Layer) -> Pixels | None:
        """Return the layer's values as RGBA. Nothing is dilated, so drawn area is true area."""
        if layer.colormap is None:
            return None
        if layer.channel is None:
            return layer.colormap.map_levels(self._sample_labels(self._label_map.probability))
        if layer.is_attribution:
            return layer.colormap(self._render_attribution(layer.channel) * (self._prediction > 0))
        if layer.model is not None:
            return layer.colormap(self._render_heatmap(layer.model))
        viewport = self._store_viewport
        siou = viewport.resample(self._read_channel(layer.channel), cv2.INTER_NEAREST)
        rgba = layer.colormap(siou)
        rgba[np.isnan(siou) | (self._prediction != MALIGNANT)] = 0
        return rgba

    def _paint_styles(self, image: CellArray, styles: Sequence[Style]) -> Pixels:
        if not styles:
            return np.zeros((*self._size[::-1], 4), np.uint8)
        margin = BORDER_PX  # so that the image's edge gets no outline
        corner = np.round(self._corner_px / self._slide_px_per_px).astype(int) - margin
        tile_px = self._label_map.grid.tile.width / self._slide_px_per_px[0]
        viewport = self._make_viewport(self._label_map.grid.cell_px, margin)
        # A pixel takes the most severe category that it covers, so that no region disappears.
        pixels = viewport.resample(viewport.pool_maximum(image[viewport.window]), cv2.INTER_NEAREST)
        rgba = paint_styles(pixels, styles, tile_px, corner.tolist())
        return np.ascontiguousarray(rgba[margin:-margin, margin:-margin])

    @functools.cached_property
    def _prediction(self) -> CellArray:
        return self._sample_labels(self._label_map.prediction)

    def _sample_labels(self, image: np.ndarray) -> np.ndarray:
        """Sample an array of the label map at the centre of each pixel."""
        viewport = self._make_viewport(self._label_map.grid.cell_px)
        return viewport.resample(image[viewport.window], cv2.INTER_NEAREST)

    def _make_viewport(
        self, cell_px: np.ndarray, margin_px: int = 0, padding_cells: float = 0
    ) -> CellViewport:
        corner_px = self._corner_px - margin_px * self._slide_px_per_px
        size = np.add(self._size, 2 * margin_px)
        return CellViewport(
            corner_px / cell_px, self._slide_px_per_px / cell_px, size, padding_cells
        )

    @property
    def _maps(self) -> MapStore:
        assert self._optional_maps is not None
        return self._optional_maps

    @functools.cached_property
    def _level(self) -> int:
        grid = self._label_map.record.source.grid
        extent_px = np.minimum(self._slide_px_per_px * self._size, grid.slide)
        excess = max(1, np.prod(extent_px / grid.cell_px) / _MAX_CELLS_READ)
        return min(math.ceil(math.log(excess, 4)), self._maps.level_count - 1)

    @functools.cached_property
    def _store_viewport(self) -> CellViewport:
        grid = self._label_map.record.source.grid
        blur_radius_cells = 4 * SEAM_BLUR_TILES * grid.tile_cells
        return self._make_viewport(grid.cell_px * 2**self._level, padding_cells=blur_radius_cells)

    def _read_channel(self, channel: str) -> Floats:
        index = self._maps.channels.index(channel)
        return self._maps.get_level(self._level)[(index, *self._store_viewport.window)]

    def _render_attribution(self, channel: str) -> Floats:
        viewport, values = self._store_viewport, self._read_channel(channel)
        if channel == ATTRIBUTION and (shift := self._label_map.attribution_shift) is not None:
            values = values + self._sample_at_store_cells(shift, values.shape)
        log_odds = viewport.resample(viewport.pool_mean(np.nan_to_num(values)), cv2.INTER_LINEAR)
        return to_display_attribution(log_odds)

    def _sample_at_store_cells(self, image: Floats, shape: tuple[int, ...]) -> Floats:
        """Sample an array of the label map at the cells that `_read_channel` returns."""
        store_cells_per_label_cell = (
            self._label_map.record.source.grid.tile_cells // self._label_map.grid.tile_cells
        )
        rows, columns = (
            ((window.start + np.arange(count)) << self._level) // store_cells_per_label_cell
            for window, count in zip(self._store_viewport.window, shape, strict=True)
        )
        return image[np.ix_(rows, columns)]

    def _render_heatmap(self, model: int) -> Floats:
        record, viewport = self._label_map.record, self._store_viewport
        raw = self._read_channel(record.models[model].channel)
        heatmap = record.ensemble.to_display_heatmap(model, raw)
        if not record.models[model].dense:
            heatmap = blur_tile_seams(heatmap, record.source.grid.tile_cells / 2**self._level)
        is_rollout = record.models[model].heatmap.method == "rollout"
        mask = self._prediction == MALIGNANT if is_rollout else self._prediction > 0
        return viewport.resample(heatmap, cv2.INTER_LINEAR) * mask
