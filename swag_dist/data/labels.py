"""The label that stands for no label."""

from collections.abc import Collection

_MARKERS = (-100, 255)  # torch's `ignore_index`, and what masks of bytes use
_FEW = 40


def ignored_label(labels: Collection[int], given: int | None) -> int | None:
    """`given` is --ignore. By default it is a marker among labels that count classes from 0 or 1.

    So 255 is a class in masks of black and white, or of evenly spread greys.
    """
    if given is not None:
        return given
    for marker in _MARKERS:
        others = set(labels) - {marker}
        are_counted = (
            len(others) > 1 and min(others) >= 0 and max(others) <= max(_FEW, 2 * len(others))
        )
        if marker in labels and are_counted and not 0 <= marker < max(others) + _FEW:
            return marker
    return None
