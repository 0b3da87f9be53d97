"""Synthetic rigs with a ground-truth alignment, generated from registered image pairs."""

import io
from functools import cache
from typing import NamedTuple

import av
import cv2
import numpy as np
from numpy.random import Generator

from benchmarks.common import ImagePairs
from duskfuse.runtime.alignment.estimate.edges import resize_antialiased, scale_size
from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.core.geometry import Matrix, make_scale_matrix, make_translation_matrix
from duskfuse.runtime.core.image_files import match_images
from duskfuse.runtime.core.image_ops import Image, Size, get_size_wh, to_luma, to_uint8
from duskfuse.runtime.pipeline.pair_sampler import PairSampler
from tests.helpers import DATA_DIRECTORY

THERMAL_SIZES = (160, 120), (256, 192), (320, 256), (384, 288)
# Published pairs have up to 1% registration error, so they are accurate to 3 thermal pixels only
# after downscaling by this factor. A 640x512 thermal image is synthesized from the visible image.
MIN_DOWNSCALE_FACTOR = 1.5
# Repeated entries weight the random choice.
WEATHER_CHOICES = "clear", "clear", "clear", "clear", "dark", "fog"
# The thermal camera's field of view, relative to the visible camera's.
THERMAL_FOV_CHOICES = "similar", "similar", "narrow", "wide"
# A scene counts as lit if its mean visible luma exceeds this value.
LIT_LUMA_THRESHOLD = 70


class SyntheticRig(NamedTuple):
    """The frames of a simulated camera pair, with their ground truth.

    Attributes:
        frames: Grayscale (thermal, visible) pairs.
        visible_from_thermal: The true homography from thermal to visible pixel coordinates.
        metadata: The randomly chosen conditions, by which results are grouped.
    """

    frames: ImagePairs
    visible_from_thermal: Matrix
    metadata: dict[str, object]


@cache
def _load_still_pairs(dataset_name: str, split: str) -> ImagePairs:
    directory = DATA_DIRECTORY / dataset_name / split
    pairs = (read_image_pair(*paths) for paths in match_images(directory / "ir", directory / "vi"))
    return [(thermal, to_luma(visible)) for thermal, visible in pairs]


@cache
def _sample_clip_pairs(clip_name: str, pair_count: int = 6) -> ImagePairs:
    directory = DATA_DIRECTORY / "m3svd" / clip_name
    pairs = PairSampler(directory / "ir.mp4", directory / "vi.mp4").sample_aligned_pairs(pair_count)
    return [(thermal, to_luma(visible)) for thermal, visible in pairs]


def generate_rig(seed: int, split: str = "test") -> SyntheticRig:
    """Generate the rig for `seed` from the images of the dataset `split`, "train" or "test"."""
    rng = np.random.default_rng(seed)
    source, scene = _choose_scene(rng, split)
    weather = rng.choice(WEATHER_CHOICES)
    thermal_fov = str(rng.choice(THERMAL_FOV_CHOICES))
    has_text_overlay, is_compressed = rng.random(2) < (0.7 if weather != "clear" else 0.3)

    scene_size = get_size_wh(scene[0][0])
    usable_sizes = [
        size for size in THERMAL_SIZES if min(np.divide(scene_size, size)) >= MIN_DOWNSCALE_FACTOR
    ]
    thermal_size = (
        usable_sizes[rng.integers(len(usable_sizes))] if usable_sizes else THERMAL_SIZES[0]
    )
    if rng.random() < 0.15:
        thermal_size = 640, 512
        scene = [(_synthesize_thermal(visible), visible) for _, visible in scene]
        source = f"synthesized {source}"
    scene_from_thermal = _sample_thermal_view(scene_size, thermal_size, thermal_fov == "wide", rng)
    visible_size, visible_from_scene = _sample_visible_view(scene_size, thermal_fov, rng)
    background_pairs = _load_still_pairs("roadscene", split)
    background = cv2.resize(background_pairs[rng.integers(len(background_pairs))][1], visible_size)

    thermal_from_scene = np.linalg.inv(scene_from_thermal)
    thermal_frames = [
        _render_view(thermal, thermal_from_scene, thermal_size) for thermal, _ in scene
    ]
    visible_frames = [
        _render_view(visible, visible_from_scene, visible_size, background) for _, visible in scene
    ]
    if weather == "dark":
        visible_frames = [frame * rng.uniform(0, 0.03) + 12 for frame in visible_frames]
    elif weather == "fog":
        haze = np.linspace(150, 200, visible_size[1])[:, None]
        transmission = rng.uniform(0, 0.06)
        visible_frames = [haze + (frame - 128.0) * transmission for frame in visible_frames]
        # Fog also reduces thermal contrast.
        thermal_frames = [120 + (frame - 128.0) * transmission * 4 for frame in thermal_frames]

    frames_by_camera = []
    overlay_layout = int(rng.integers(3))
    for clean_frames in (thermal_frames, visible_frames):
        frames = [
            to_uint8(frame + rng.standard_normal(frame.shape, np.float32)) for frame in clean_frames
        ]
        if has_text_overlay:
            for index, frame in enumerate(frames):
                draw_text_overlay(frame, index, overlay_layout)
        frames_by_camera.append(compress_frames(frames, 36) if is_compressed else frames)

    mean_luma = np.mean([visible for _, visible in scene])
    metadata = {
        "source": source,
        "weather": weather,
        "thermal_fov": thermal_fov,
        "thermal_width": thermal_size[0],
        "has_text_overlay": has_text_overlay,
        "is_compressed": is_compressed,
        "is_lit": weather == "clear" and "smoke" not in source and mean_luma > LIT_LUMA_THRESHOLD,
    }
    pairs = list(zip(*frames_by_camera, strict=True))
    return SyntheticRig(pairs, visible_from_scene @ scene_from_thermal, metadata)


def _choose_scene(rng: Generator, split: str) -> tuple[str, ImagePairs]:
    """Return the description and the pairs of a random scene.

    A scene is one still pair, four unrelated pairs that simulate a moving rig ("drive"), or a video
    clip. The clips are reserved for the test split.
    """
    if split == "test" and rng.random() < 0.3:
        clip_name = rng.choice(["stairs", "scooters", "smoke"])
        return f"{clip_name} clip", _sample_clip_pairs(clip_name)
    # MSRS is excluded because its registration error is too large for a ground truth.
    dataset_name = rng.choice(["roadscene", "m3fd"], p=[0.7, 0.3])
    all_pairs = _load_still_pairs(dataset_name, split)
    pair_count = rng.choice([1, 4])
    pairs = [all_pairs[index] for index in rng.choice(len(all_pairs), pair_count, replace=False)]
    size = get_size_wh(pairs[0][0])
    scene = [(cv2.resize(thermal, size), cv2.resize(visible, size)) for thermal, visible in pairs]
    return f"{dataset_name} {'still' if len(scene) == 1 else 'drive'}", scene


def _synthesize_thermal(visible: Image) -> Image:
    """Return an image with the edges of `visible`, but a non-monotonic intensity mapping."""
    return cv2.GaussianBlur(cv2.absdiff(visible, 110), (0, 0), 1)  # type: ignore[call-overload]


def _sample_thermal_view(
    scene_size: Size, thermal_size: Size, is_wide: bool, rng: Generator
) -> Matrix:
    """Return a random `scene_from_thermal` similarity transform."""
    scene_fraction = 0.95 if is_wide else rng.uniform(0.75, 0.95)
    scale = min(np.divide(scene_size, thermal_size)) * scene_fraction
    center = thermal_size[0] / 2, thermal_size[1] / 2
    rotation = cv2.getRotationMatrix2D(center, rng.uniform(-4, 4), scale)
    margin = np.subtract(scene_size, np.multiply(thermal_size, scale))
    offset = np.subtract(scene_size, thermal_size) / 2 + margin * rng.uniform(-0.4, 0.4, 2)
    return make_translation_matrix(*offset) @ np.vstack([rotation, [0, 0, 1]])


def _sample_visible_view(scene_size: Size, thermal_fov: str, rng: Generator) -> tuple[Size, Matrix]:
    """Return a random visible frame size and `visible_from_scene` transform."""
    if thermal_fov == "narrow":
        visible_size = 1920, 1080
    else:
        visible_size = [(640, 480), (1280, 720)][rng.integers(2)]
    # The scene's width divided by the visible frame's width.
    width_ratios = {"similar": 1.0, "narrow": rng.uniform(0.3, 0.5), "wide": rng.uniform(1.3, 1.7)}
    scale = width_ratios[thermal_fov] * visible_size[0] / scene_size[0]
    scaled_size = scale_size(scene_size, scale)
    origin = np.subtract(visible_size, scaled_size) * rng.uniform(0.3, 0.7, 2)
    matrix = make_translation_matrix(*origin) @ make_scale_matrix(scaled_size, scene_size)
    return visible_size, matrix


def _render_view(
    scene: Image, camera_from_scene: Matrix, size: Size, background: Image | None = None
) -> Image:
    """Warp `scene` into a frame of `size`, over `background` or with a replicated border."""
    scene_size = get_size_wh(scene)
    scale = min(1, abs(camera_from_scene[0, 0]))
    downscaled = resize_antialiased(scene, scale_size(scene_size, scale))
    affine = (camera_from_scene @ make_scale_matrix(scene_size, get_size_wh(downscaled)))[:2]
    if background is None:
        return cv2.warpAffine(downscaled, affine, size, borderMode=cv2.BORDER_REPLICATE)
    return cv2.warpAffine(
        downscaled, affine, size, background.copy(), borderMode=cv2.BORDER_TRANSPARENT
    )


def draw_text_overlay(frame: Image, clock_seconds: int, layout: int) -> None:
    """Draw a camera's on-screen text into `frame`, at positions relative to the frame size.

    `layout` 0 draws only a clock that shows `clock_seconds`, 1 adds a camera name, and 2 adds three
    more labels.
    """
    height, width = frame.shape[:2]
    labels = [
        (f"2027-01-04 23:15:{clock_seconds:02d}", 0.03, 0.08),
        ("NORTH GATE CAM 01", 0.5, 0.95),
        ("REC 25 FPS", 0.7, 0.08),
        ("E=0.95 21.5 C", 0.03, 0.95),
        ("-- + --", 0.42, 0.52),
    ]
    label_count = (1, 2, 5)[layout]
    thickness = max(1, round(width / 320))
    for text, x, y in labels[:label_count]:
        origin = round(x * width), round(y * height)
        cv2.putText(frame, text, origin, 0, width / 800, (255, 255, 255), thickness, cv2.LINE_AA)


def compress_frames(frames: list[Image], crf: int) -> list[Image]:
    """Encode grayscale `frames` as H.264 at `crf`, without deblocking, and decode them again."""
    options = {"crf": str(crf), "preset": "ultrafast", "threads": "1"}
    buffer = io.BytesIO()
    with av.open(buffer, "w", "matroska") as container:
        stream = container.add_stream("libx264", 25, options)
        stream.codec_context.width, stream.codec_context.height = get_size_wh(frames[0])
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="gray")))
        container.mux(stream.encode(None))
    with av.open(io.BytesIO(buffer.getvalue()), "r") as container:
        return [frame.to_ndarray(format="gray") for frame in container.decode(video=0)]
