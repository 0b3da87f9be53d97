"""Construction, comparison and validation of alignments, and point mapping between the cameras."""

import numpy as np

from duskfuse.runtime.alignment.lenses import distort_points, undistort_points
from duskfuse.runtime.cameras.rig import Alignment
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.geometry import (
    Matrix,
    Points,
    make_point_grid,
    make_scale_matrix,
    make_translation_matrix,
    transform_points,
)
from duskfuse.runtime.core.image_ops import (
    Size,
    fit_size,
    get_centering_offset,
    has_same_aspect_ratio,
)

ALIGNMENT_TOLERANCE_FRACTION = 0.015  # of the overlap's width
MIN_OVERLAP_FRACTION = 0.01  # of the visible frame's area
OVERLAP_SAMPLES_PER_AXIS = 48
MAX_ROTATION_DEGREES = 30
MAX_SCALE_ANISOTROPY = 1.7
MAX_SHEAR = 0.2  # cosine of the angle between the transformed axes
MAX_PERSPECTIVE_RATIO = 2.5  # between the projective depths of the thermal frame's corners


def map_visible_to_thermal(alignment: Alignment, visible_points: Points) -> Points:
    """Map `visible_points` to thermal pixels. Both use the frame sizes stored in `alignment`."""
    undistorted = undistort_points(
        visible_points, alignment.visible_lens, alignment.visible_size_wh
    )
    thermal_points = transform_points(np.linalg.inv(alignment.visible_from_thermal), undistorted)
    return distort_points(thermal_points, alignment.thermal_lens, alignment.thermal_size_wh)


def make_alignment(
    visible_from_thermal: Matrix, thermal_size: Size, visible_size: Size, **fields: object
) -> Alignment:
    """Build an `Alignment` from a homography, normalized and rounded to 9 significant digits.

    `fields` sets the other `Alignment` fields by their config keys.
    """
    normalized = visible_from_thermal / visible_from_thermal[2, 2]
    rows = [[float(f"{value:.9g}") for value in row] for row in normalized]
    values = {"rgb_from_ir": rows, "ir_size_wh": thermal_size, "rgb_size_wh": visible_size}
    return Alignment.model_validate(values | fields)


def make_identity_alignment(thermal_size: Size, visible_size: Size, **fields: object) -> Alignment:
    """Build an alignment that only scales `thermal_size` to `visible_size`.

    It applies to cameras with the same field of view. `fields` is passed to `make_alignment`.
    """
    matrix = make_scale_matrix(visible_size, thermal_size)
    return make_alignment(matrix, thermal_size, visible_size, **fields)


def make_centered_alignment(thermal_size: Size, visible_size: Size, **fields: object) -> Alignment:
    """Build an alignment that letterboxes `thermal_size` into `visible_size`.

    It is the default when the cameras' geometry is unknown. `fields` is passed to `make_alignment`.
    """
    fitted_size = fit_size(thermal_size, visible_size)
    translation = make_translation_matrix(*get_centering_offset(fitted_size, visible_size))
    matrix = translation @ make_scale_matrix(fitted_size, thermal_size)
    return make_alignment(matrix, thermal_size, visible_size, **fields)


def get_initial_alignment(
    previous: Alignment | None, thermal_size: Size, visible_size: Size
) -> Alignment:
    """Return `previous` if it matches the frames' aspect ratios, or else an identity alignment.

    A new estimate inherits its lenses, sizes, distance and parallax from the result.
    """
    if previous and matches_aspect_ratio(previous, thermal_size, visible_size):
        return previous
    return make_identity_alignment(thermal_size, visible_size)


def replace_homography(
    alignment: Alignment, visible_from_thermal: Matrix, error_px: float | None
) -> Alignment:
    """Return a copy of `alignment` with new `visible_from_thermal` and `error_px` values."""
    fields = alignment.model_dump(by_alias=True, exclude={"visible_from_thermal"})
    fields["error_px"] = error_px and round(error_px, 2)
    return make_alignment(
        visible_from_thermal, alignment.thermal_size_wh, alignment.visible_size_wh, **fields
    )


def matches_aspect_ratio(alignment: Alignment, thermal_size: Size, visible_size: Size) -> bool:
    """Return whether both frame sizes have the aspect ratios stored in `alignment`, within 1%.

    A different resolution has the same field of view, but a different aspect ratio implies a crop.
    """
    sizes = (alignment.thermal_size_wh, thermal_size), (alignment.visible_size_wh, visible_size)
    return all(has_same_aspect_ratio(expected, actual, 0.01) for expected, actual in sizes)


def sample_overlap_points(alignment: Alignment) -> Points:
    """Return the points of a uniform visible grid that `alignment` maps into the thermal frame."""
    visible_points = make_point_grid(alignment.visible_size_wh, OVERLAP_SAMPLES_PER_AXIS)
    thermal_points = map_visible_to_thermal(alignment, visible_points)
    is_inside = ((thermal_points >= 0) & (thermal_points < alignment.thermal_size_wh)).all(axis=1)
    return visible_points[is_inside]


def alignments_differ(first: Alignment, second: Alignment) -> bool:
    """Return whether `first` and `second` differ by more than estimation error plus parallax."""
    visible_points = sample_overlap_points(first)
    second_visible_points = transform_points(
        make_scale_matrix(second.visible_size_wh, first.visible_size_wh), visible_points
    )
    second_thermal_points = transform_points(
        make_scale_matrix(first.thermal_size_wh, second.thermal_size_wh),
        map_visible_to_thermal(second, second_visible_points),
    )
    first_thermal_points = map_visible_to_thermal(first, visible_points)
    distance_px = np.linalg.norm(first_thermal_points - second_thermal_points, axis=1).mean()
    distance_fraction = distance_px / np.ptp(first_thermal_points[:, 0])
    parallax_px = np.linalg.norm(first.parallax_px or second.parallax_px or 0)
    parallax_fraction = parallax_px / np.ptp(visible_points[:, 0])
    return bool(distance_fraction > ALIGNMENT_TOLERANCE_FRACTION + parallax_fraction)


def validate_alignment(alignment: Alignment, hint: str) -> None:
    """Raise `InputError` if `alignment` is implausible for two cameras that face the same way.

    `hint` describes the fix and is appended to the message.
    """
    if reason := _find_violated_constraint(alignment):
        raise InputError(f"The alignment is implausible: {reason}. {hint}")


def _find_violated_constraint(alignment: Alignment) -> str | None:
    """Describe the first plausibility limit that `alignment` exceeds, or return None."""
    matrix = np.array(alignment.visible_from_thermal)
    points = sample_overlap_points(alignment)
    sample_count = OVERLAP_SAMPLES_PER_AXIS**2
    if len(points) < MIN_OVERLAP_FRACTION * sample_count:
        return (
            f"the cameras barely overlap. The overlap is {len(points) / sample_count:.2%} of the "
            f"visible frame; the minimum is {MIN_OVERLAP_FRACTION:.0%}"
        )
    # The thermal unit vectors are transformed at the center of the overlap.
    undistorted = undistort_points(points, alignment.visible_lens, alignment.visible_size_wh)
    center = undistorted.mean(axis=0)
    thermal_center = transform_points(np.linalg.inv(matrix), center)
    x_axis, y_axis = transform_points(matrix, thermal_center + np.eye(2)) - center
    scales = np.linalg.norm([x_axis, y_axis], axis=1)
    depths = make_point_grid(alignment.thermal_size_wh, 2) @ matrix[2, :2] + matrix[2, 2]
    if np.linalg.det([x_axis, y_axis]) <= 0:
        return "it mirrors the thermal image"
    rotation_degrees = abs(np.degrees(np.arctan2(x_axis[1], x_axis[0])))
    if rotation_degrees > MAX_ROTATION_DEGREES:
        return (
            f"it rotates the thermal image by {rotation_degrees:.0f}°; the maximum is "
            f"{MAX_ROTATION_DEGREES}°"
        )
    if scales.max() > MAX_SCALE_ANISOTROPY * scales.min():
        return (
            f"it stretches the thermal image. The x and y scales are {scales[0]:.2f} and "
            f"{scales[1]:.2f}; the maximum ratio is {MAX_SCALE_ANISOTROPY}"
        )
    if abs(x_axis @ y_axis) > MAX_SHEAR * scales.prod():
        shear = abs(x_axis @ y_axis) / scales.prod()
        return f"it shears the thermal image. The shear is {shear:.2f}; the maximum is {MAX_SHEAR}"
    if depths.max() > MAX_PERSPECTIVE_RATIO * depths.min():
        return (
            "its perspective distortion is too strong. The projective depth ranges from "
            f"{depths.min():.2f} to {depths.max():.2f}; the maximum ratio is "
            f"{MAX_PERSPECTIVE_RATIO}"
        )
    return None
