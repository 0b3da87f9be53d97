"""The `demo` rig: a synthetic night road, rendered for a thermal and a visible camera.

Scene coordinates are in meters: x points right, y up from the road, and z ahead of the camera.
"""

import itertools
import math
from collections.abc import Callable, Generator, Sequence
from functools import cache, partial
from typing import NamedTuple

import cv2
import numpy as np

from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.core.frames import CapturedFrame
from duskfuse.runtime.core.image_ops import Array, Image, to_uint8
from duskfuse.runtime.core.lazy_image import LazyImage

WIDTH, HEIGHT = 640, 512
FPS = 30
HORIZON_ROW = 236
FOCAL_LENGTH_PX = 620
CAMERA_HEIGHT_METERS = 1.4
SPEED_METERS_PER_SECOND = 2.4
LOOP_FRAME_COUNT = 300
LOOP_DISTANCE_METERS = SPEED_METERS_PER_SECOND * LOOP_FRAME_COUNT / FPS
CAR_X_METERS, CAR_Z_METERS = -2.6, 15.0
CAR_LAMP_OFFSETS_METERS = (-0.62, 0.62)
# The noise image has this many extra rows, so that consecutive frames can use different crops.
NOISE_MARGIN_ROWS = 64

# The digits on the speed limit sign, as polylines in the unit square.
_DIGIT_THREE = ((0, 0.9), (0.5, 1), (0.95, 0.8), (0.45, 0.53), (1, 0.27), (0.55, 0), (0, 0.1))
_DIGIT_ZERO = (
    (0.5, 1),
    (0.9, 0.85),
    (1, 0.5),
    (0.9, 0.15),
    (0.5, 0),
    (0.1, 0.15),
    (0, 0.5),
    (0.1, 0.85),
    (0.5, 1),
)

BgrColor = tuple[float, float, float]


class Material(NamedTuple):
    """The appearance of a shape to both cameras.

    Attributes:
        color: The visible color under full illumination.
        thermal_intensity: The thermal intensity before attenuation with distance, from 0 to 255.
        illumination: The factor on `color`, or 0 to light the shape with the rig's headlights.
    """

    color: BgrColor
    thermal_intensity: float
    illumination: float = 0


class DemoSource(Source):
    """The looping demo scene, from the thermal camera if `is_thermal` or else the visible one."""

    fps = FPS
    loop_frame_count = LOOP_FRAME_COUNT

    def __init__(self, is_thermal: bool) -> None:
        self.name = "the demo's thermal camera" if is_thermal else "the demo's visible camera"
        self.is_thermal = is_thermal

    def iter_captures(self) -> Generator[CapturedFrame, None, None]:
        for index in itertools.count():
            image = LazyImage(partial(render_demo_frame, index, self.is_thermal))
            yield CapturedFrame(image, index / FPS, round(index * 1e9 / FPS))


def render_demo_frame(index: int, is_thermal: bool) -> Image:
    """Render frame `index` at `WIDTH` x `HEIGHT`, in gray if `is_thermal` and otherwise in BGR."""
    seconds = index % LOOP_FRAME_COUNT / FPS
    sway = math.sin(2 * math.pi * index / LOOP_FRAME_COUNT)
    canvas = DemoCanvas(is_thermal)

    def compute_depths(start_z: float, count_per_loop: int, max_z: float) -> list[float]:
        """Return the current z coordinates of evenly spaced static objects, up to `max_z`."""
        spacing = LOOP_DISTANCE_METERS / count_per_loop
        nearest_z = (start_z - SPEED_METERS_PER_SECOND * seconds) % spacing + 1.5
        return list(np.arange(nearest_z, max_z, spacing))

    for z in compute_depths(0, 4, 70):
        lane_marking = [(-0.08, 0, z), (0.08, 0, z), (0.08, 0, z + 2.5), (-0.08, 0, z + 2.5)]
        canvas.draw_polygon(lane_marking, Material((225, 230, 230), 96))
    # Each object is its z coordinate, its draw function and its x coordinate.
    objects: list[tuple[float, Callable[[float, float], None], float]] = [
        *((z, canvas.draw_tree, -9.5) for z in compute_depths(1, 3, 80)),
        *((z, canvas.draw_tree, 10.5) for z in compute_depths(5, 3, 80)),
        *((z, canvas.draw_sign, 3.9) for z in compute_depths(11, 1, 60)),
        (CAR_Z_METERS, canvas.draw_car, CAR_X_METERS),
        (13.0, partial(canvas.draw_pedestrian, seconds=seconds), CAR_X_METERS + 0.9 + 0.5 * sway),
        (13.5, partial(canvas.draw_pedestrian, seconds=seconds + 0.3), 5.7 - 0.4 * sway),
    ]
    for z, draw_object, x in sorted(objects, key=lambda scene_object: -scene_object[0]):
        draw_object(x, z)
    if is_thermal:
        image = cv2.GaussianBlur(canvas.image, (3, 3), 0.9)
    else:
        image = cv2.add(canvas.image, _render_glare())
    noise_row = index * 37 % NOISE_MARGIN_ROWS
    return cv2.add(image, _generate_noise(is_thermal)[noise_row : noise_row + HEIGHT])


def _project_point(x: float, y: float, z: float) -> tuple[float, float]:
    column = WIDTH / 2 + FOCAL_LENGTH_PX * x / z
    row = HORIZON_ROW + FOCAL_LENGTH_PX * (CAMERA_HEIGHT_METERS - y) / z
    return column, row


def _compute_headlight_illumination(x: Array | float, z: Array | float) -> Array:
    """Return the illumination of (`x`, `z`) by the rig's own headlights, from 0 to 1."""
    return np.asarray(0.03 + 0.9 * np.exp(-((x / (1.6 + 0.1 * z)) ** 2)) / (1 + (z / 13) ** 2))


class DemoCanvas:
    """Draws shapes onto `image`, in thermal intensity if `is_thermal` and otherwise in color."""

    def __init__(self, is_thermal: bool) -> None:
        self.is_thermal = is_thermal
        self.image = _render_background(is_thermal).copy()

    def draw_polygon(
        self, vertices: Sequence[tuple[float, float, float]], material: Material
    ) -> None:
        """Fill the polygon of (x, y, z) `vertices` with `material`, shaded at its first vertex."""
        x, _, z = vertices[0]
        fill_color: tuple[float, ...]
        if self.is_thermal:
            transmittance = math.exp(-z / 130)
            fill_color = (60 + (material.thermal_intensity - 60) * transmittance,)
        else:
            illumination = material.illumination or float(_compute_headlight_illumination(x, z))
            fill_color = tuple(channel * illumination for channel in material.color)
        # The coordinates are fixed-point, with 4 fractional bits.
        points = np.array([_project_point(*vertex) for vertex in vertices]) * 16
        cv2.fillPoly(self.image, [points.astype(np.int32)], fill_color, cv2.LINE_AA, shift=4)

    def draw_capsule(
        self,
        z: float,
        start: tuple[float, float],
        end: tuple[float, float],
        radius: float,
        material: Material,
    ) -> None:
        """Draw a line of `material` from `start` to `end` at depth `z`, with caps of `radius`.

        `start` and `end` are (x, y). If they are equal, the result is a disk.
        """
        start_angle = math.atan2(end[1] - start[1], end[0] - start[0]) + math.pi / 2
        vertices = []
        for cap_index, (x, y) in enumerate((start, end)):
            for step in range(9):
                angle = start_angle + math.pi * (cap_index + step / 8)
                vertices.append((x + radius * math.cos(angle), y + radius * math.sin(angle), z))
        self.draw_polygon(vertices, material)

    def draw_tree(self, x: float, z: float) -> None:
        """Draw a conifer at (`x`, `z`)."""
        self.draw_capsule(z, (x, 0.1), (x, 2), 0.16, Material((40, 60, 80), 104))
        for y, half_width in ((1.6, 1.7), (3.0, 1.35), (4.3, 0.95)):
            triangle = [(x - half_width, y, z), (x + half_width, y, z), (x, y + 2.3, z)]
            self.draw_polygon(triangle, Material((70, 150, 60), 108 - 5 * y, illumination=0.07))

    def draw_pedestrian(self, x: float, z: float, seconds: float) -> None:
        """Draw a pedestrian at (`x`, `z`), `seconds` into a gait cycle of one second."""
        stride = 0.24 * math.sin(2 * math.pi * seconds)
        clothing_color = (50, 45, 45)
        leg = Material(clothing_color, 215)
        torso = Material(clothing_color, 200)
        arm = Material(clothing_color, 232)
        head = Material((90, 110, 140), 255)
        for offset in (stride, -stride):
            self.draw_capsule(z, (x, 0.9), (x + offset, 0.08), 0.085, leg)
        self.draw_capsule(z, (x, 1.0), (x, 1.34), 0.17, torso)
        for offset in (stride, -stride):
            self.draw_capsule(z, (x, 1.38), (x + 1.3 * offset, 0.88), 0.055, arm)
        self.draw_capsule(z, (x, 1.66), (x, 1.68), 0.115, head)

    def draw_car(self, x: float, z: float) -> None:
        """Draw the front of a car at (`x`, `z`)."""
        tire = Material((20, 20, 20), 190)
        windshield = Material((90, 70, 60), 48)
        body = Material((60, 50, 130), 125)
        grille = Material((20, 20, 20), 205)
        lamp = Material((255, 255, 255), 165, illumination=1)
        for offset in (-0.68, 0.68):
            self.draw_capsule(z, (x + offset, 0.13), (x + offset, 0.4), 0.13, tire)
        cabin = [(x - 0.8, 0.9, z), (x + 0.8, 0.9, z), (x + 0.6, 1.45, z), (x - 0.6, 1.45, z)]
        self.draw_polygon(cabin, windshield)
        self.draw_capsule(z, (x - 0.58, 0.62), (x + 0.58, 0.62), 0.33, body)
        self.draw_capsule(z, (x - 0.28, 0.52), (x + 0.28, 0.52), 0.11, grille)
        for offset in CAR_LAMP_OFFSETS_METERS:
            self.draw_capsule(z, (x + offset, 0.7), (x + offset, 0.7), 0.12, lamp)

    def draw_sign(self, x: float, z: float) -> None:
        """Draw a speed limit sign at (`x`, `z`). To the thermal camera it is a uniform disk."""
        illumination = min(0.92, (20 / z) ** 2)
        center = (x, 2.7)
        pole = Material((150, 150, 150), 92, 0.3 * illumination)
        red_paint = Material((35, 35, 225), 84, illumination)
        white_paint = Material((240, 240, 240), 84, illumination)
        black_paint = Material((15, 15, 15), 84, illumination)
        self.draw_capsule(z, (x, 0), center, 0.04, pole)
        self.draw_capsule(z, center, center, 0.62, red_paint)
        self.draw_capsule(z, center, center, 0.48, white_paint)
        for digit, left in ((_DIGIT_THREE, x - 0.3), (_DIGIT_ZERO, x + 0.05)):
            points = [(left + 0.25 * u, 2.47 + 0.46 * v) for u, v in digit]
            for start, end in itertools.pairwise(points):
                self.draw_capsule(z, start, end, 0.035, black_paint)


@cache
def _render_background(is_thermal: bool) -> Image:
    row, column = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)
    z = FOCAL_LENGTH_PX * CAMERA_HEIGHT_METERS / np.maximum(row - HORIZON_ROW, 0.5)
    x = (column - WIDTH / 2) * z / FOCAL_LENGTH_PX
    ridge_row = HORIZON_ROW - 26 - 14 * np.sin(column / 70) - 6 * np.sin(column / 23)
    # The masks overlap, and `np.select` uses the first mask that matches.
    sky_mask = row < ridge_row
    hill_mask = row <= HORIZON_ROW
    edge_line_mask = np.abs(np.abs(x) - 3.35) < 0.06
    road_mask = np.abs(x) < 3.6
    if is_thermal:
        tire_tracks = 7 * np.exp(-(((np.abs(np.abs(x) - 1.8) - 0.7) / 0.3) ** 2))
        transmittance = np.exp(-z / 60)
        intensities = [14 + 30 * row / HORIZON_ROW, 58, 66 + (34 + tire_tracks) * transmittance]
        grass_intensity = 62 + 10 * transmittance
        return to_uint8(np.select([sky_mask, hill_mask, road_mask], intensities, grass_intensity))
    illumination = _compute_headlight_illumination(x, z)[..., None]
    masks = [mask[..., None] for mask in (sky_mask, hill_mask, edge_line_mask, road_mask)]
    colors = [
        np.array([30, 15, 8]) * (0.4 + row / HORIZON_ROW)[..., None],
        np.array([9, 7, 5]),
        np.array([225, 230, 230]) * illumination,
        np.array([104, 114, 122]) * illumination,
    ]
    grass_color = np.array([50, 105, 70]) * illumination
    return to_uint8(np.select(masks, colors, grass_color))


@cache
def _render_glare() -> Image:
    """Render the bloom of the car's lamps. Its saturated core hides the adjacent pedestrian."""
    row, column = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)
    bloom = np.zeros((HEIGHT, WIDTH), np.float32)
    for offset in CAR_LAMP_OFFSETS_METERS:
        lamp_column, lamp_row = _project_point(CAR_X_METERS + offset, 0.7, CAR_Z_METERS)
        bloom += 1000 / (1 + ((column - lamp_column) ** 2 + (row - lamp_row) ** 2) / 42**2) ** 2
    return to_uint8(bloom[..., None] * (0.8, 0.93, 1))


@cache
def _generate_noise(is_thermal: bool) -> Image:
    row_count = HEIGHT + NOISE_MARGIN_ROWS
    shape = (row_count, WIDTH) if is_thermal else (row_count, WIDTH, 3)
    return np.random.default_rng(0).integers(0, 5, shape, np.uint8)
