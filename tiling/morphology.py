"""Operations on masks, with sizes in micrometres."""

from collections.abc import Callable

import cv2
import numpy as np

from wsi.geometry import Mask


def compute_distance_px(mask: Mask) -> np.ndarray:
    """Return each set pixel's distance to an unset one. Pixels outside the image count as set."""
    return cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)


def _get_bounding_window(mask: Mask, margin_px: int = 0) -> tuple[slice, slice]:
    """Return the mask's bounding window, so that operations skip the background."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return np.s_[
        max(0, top - margin_px) : top + height + margin_px,
        max(0, left - margin_px) : left + width + margin_px,
    ]


def dilate_mask(mask: Mask, radius_um: float, spacing_um: float) -> Mask:
    if not mask.any():
        return mask
    # A distance transform costs the same for any radius; a kernel does not.
    window, result = (
        _get_bounding_window(mask, int(radius_um / spacing_um) + 1),
        np.zeros_like(mask),
    )
    result[window] = compute_distance_px(~mask[window]) <= radius_um / spacing_um
    return result


def erode_mask(mask: Mask, radius_um: float, spacing_um: float) -> Mask:
    window, result = _get_bounding_window(mask, 1), np.zeros_like(mask)
    result[window] = ~dilate_mask(~mask[window], radius_um, spacing_um)
    return result


def open_mask(mask: Mask, radius_um: float, spacing_um: float) -> Mask:
    """Remove structures narrower than `2 * radius_um`."""
    return dilate_mask(erode_mask(mask, radius_um, spacing_um), radius_um, spacing_um)


def close_mask(mask: Mask, radius_um: float, spacing_um: float) -> Mask:
    """Fill gaps narrower than `2 * radius_um`, except those at the image border."""
    margin = int(radius_um / spacing_um) + 2
    padded = erode_mask(
        dilate_mask(np.pad(mask, margin), radius_um, spacing_um), radius_um, spacing_um
    )
    return padded[margin:-margin, margin:-margin] | mask


def get_border(image: np.ndarray) -> np.ndarray:
    """Return the values along the four sides of `image`."""
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def label_components(mask: Mask) -> tuple[np.ndarray, np.ndarray]:
    """Return connected component labels (0 outside), and each label's OpenCV statistics."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return labels, statistics


def remove_small_regions(mask: Mask, area_um2: float, spacing_um: float) -> Mask:
    return _filter_components(
        mask, None, lambda pixel_counts: pixel_counts >= area_um2 / spacing_um**2
    )


def select_seeded_regions(mask: Mask, seeds: Mask) -> Mask:
    return _filter_components(mask, seeds, lambda seed_counts: seed_counts > 0)


def _filter_components(
    mask: Mask, counted: Mask | None, predicate: Callable[[np.ndarray], Mask]
) -> Mask:
    """Keep the components whose pixel count, within `counted` if given, satisfies `predicate`."""
    window, result = _get_bounding_window(mask, 1), np.zeros_like(mask)
    inside = np.ascontiguousarray(mask[window])
    count, label_image = cv2.connectedComponents(inside.view(np.uint8))
    labels = np.asarray(label_image, np.int32)
    pixel_labels = labels[inside]
    counts = np.bincount(
        pixel_labels if counted is None else labels[counted[window]], minlength=count
    )
    result[window][inside] = predicate(counts)[pixel_labels]
    return result
