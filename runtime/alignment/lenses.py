"""Lens distortion: mapping between a camera and an ideal pinhole with the same focal length."""

from functools import lru_cache

import numpy as np

from duskfuse.runtime.cameras.rig import Lens
from duskfuse.runtime.core.geometry import Matrix, Points, transform_points
from duskfuse.runtime.core.image_ops import Array, Size

INCIDENCE_ANGLES_RADIANS = np.linspace(0, np.radians(89), 4000)  # from the optical axis
TANGENTIAL_ITERATIONS = 5


def make_camera_matrix(lens: Lens, size: Size) -> Matrix:
    """Build the intrinsic matrix of `lens`. The principal point defaults to `size`'s center."""
    focal_x, focal_y = np.broadcast_to(lens.focal_px, 2)
    center_x, center_y = lens.centre_px or np.subtract(size, 1) / 2
    return np.array([[focal_x, 0, center_x], [0, focal_y, center_y], [0, 0, 1]])


def distort_points(points: Points, lens: Lens | None, size: Size) -> Points:
    """Apply the distortion of `lens`, if any, to pinhole `points` in an image of `size`."""
    if lens is None:
        return points
    camera_matrix = make_camera_matrix(lens, size)
    undistorted_radii, distorted_radii = _compute_radial_lut(lens)
    rays = transform_points(np.linalg.inv(camera_matrix), points)
    radial = _remap_radii(rays, undistorted_radii, distorted_radii)
    return transform_points(camera_matrix, radial + _compute_tangential_offsets(rays, lens))


def undistort_points(points: Points, lens: Lens | None, size: Size) -> Points:
    """Remove the distortion of `lens`, if any, from `points` in an image of `size`."""
    if lens is None:
        return points
    camera_matrix = make_camera_matrix(lens, size)
    undistorted_radii, distorted_radii = _compute_radial_lut(lens)
    distorted = transform_points(np.linalg.inv(camera_matrix), points)
    rays = _remap_radii(distorted, distorted_radii, undistorted_radii)
    for _ in range(TANGENTIAL_ITERATIONS if lens.p1 or lens.p2 else 0):
        radial = distorted - _compute_tangential_offsets(rays, lens)
        rays = _remap_radii(radial, distorted_radii, undistorted_radii)
    return transform_points(camera_matrix, rays)


@lru_cache(maxsize=16)
def _compute_radial_lut(lens: Lens) -> tuple[Array, Array]:
    """Return corresponding undistorted and distorted radii, in focal lengths."""
    polyval = np.polynomial.polynomial.polyval
    undistorted = np.tan(INCIDENCE_ANGLES_RADIANS)
    if lens.model == "fisheye":
        coefficients = 1, lens.k1, lens.k2, lens.k3, lens.k4
        distorted = INCIDENCE_ANGLES_RADIANS * polyval(INCIDENCE_ANGLES_RADIANS**2, coefficients)
    else:
        distorted = undistorted * polyval(undistorted**2, (1, lens.k1, lens.k2, lens.k3))
        distorted /= polyval(undistorted**2, (1, lens.k4, lens.k5, lens.k6))
    # At large radii the polynomial stops increasing, which would duplicate part of the image.
    monotonic_count = max(2, int(np.argmin(np.append(np.diff(distorted) > 0, False))))
    return undistorted[:monotonic_count], distorted[:monotonic_count]


def _remap_radii(rays: Points, source_radii: Array, target_radii: Array) -> Points:
    radius = np.linalg.norm(rays, axis=-1, keepdims=True).clip(1e-9, source_radii[-1])
    return rays * (np.interp(radius, source_radii, target_radii) / radius)


def _compute_tangential_offsets(rays: Points, lens: Lens) -> Points:
    coefficients = np.array([lens.p2, lens.p1])
    radius_squared = (rays**2).sum(axis=-1, keepdims=True)
    offsets = 2 * (rays @ coefficients)[..., None] * rays + radius_squared * coefficients
    # Rays outside any pinhole lens's field of view get no offset, which could map them into view.
    return offsets * (radius_squared < 16)
