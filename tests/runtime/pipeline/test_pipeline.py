"""The `Pipeline` and `Stream` API."""

import inspect
import re
import shutil
import threading
import time
from itertools import islice
from typing import get_type_hints

import cv2
import numpy as np
import onnx.parser
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duskfuse import Fuser, InputError, Pipeline, Stream
from duskfuse.export.onnx_import import build_bundle_from_onnx
from duskfuse.runtime.alignment.geometry import make_alignment
from duskfuse.runtime.cameras.rig import Lens, Rig
from duskfuse.runtime.core.image_files import write_image
from duskfuse.runtime.core.image_ops import resize_image
from duskfuse.runtime.inference.bundle import BUILTIN_BUNDLES_DIRECTORY
from duskfuse.runtime.pipeline.pipeline import PipelineOptions
from duskfuse.runtime.pipeline.rate_limiter import RateLimiter
from tests.fake_source import FakeSource
from tests.helpers import (
    make_noise_image,
    make_raw_frame,
    read_until,
    render_demo_pair,
    run_expect_error,
    wait_until,
    write_pairs,
)

RIG_TOML = """
[ir]
rotate = 180
kelvin_per_count = 0.04
masks = [[4, 4, 30, 8]]
[rgb]
flip = "horizontal"
[alignment]
rgb_from_ir = [[1.6, 0.05, 30], [-0.05, 1.6, 35], [0, 0, 1]]
ir_size_wh = [160, 120]
rgb_size_wh = [320, 256]
"""


@pytest.fixture
def rig_path(tmp_path):
    path = tmp_path / "rig.toml"
    path.write_text(RIG_TOML)
    return path


@pytest.fixture(scope="module")
def max_model():
    """A per-pixel maximum, which does not shift any image feature."""
    graph = """<ir_version: 8, opset_import: ["": 17]>
    maximum (float[1,1,h,w] ir, float[1,1,h,w] vis) => (float[1,1,h,w] y) { y = Max(ir, vis) }"""
    return build_bundle_from_onnx(onnx.parser.parse_model(graph), "maximum", (0, 1))


def render_spot(shape, center):
    disk = cv2.circle(np.zeros(shape, np.uint8), center, 5, 255, -1)
    return cv2.GaussianBlur(disk, (0, 0), 1)


def compute_centroid(image):
    moments = cv2.moments(cv2.subtract(image, int(np.median(image)) + 40))
    return np.array([moments["m10"], moments["m01"]]) / moments["m00"]


def test_pipeline_options_match_documented_pipeline_keywords(pytestconfig):
    # `Stream` sets these three parameters itself.
    keyword_types = get_type_hints(Pipeline.__init__)
    for name in ("rig", "is_live", "camera_names", "return"):
        del keyword_types[name]
    assert get_type_hints(PipelineOptions) == keyword_types

    args_section = inspect.getdoc(Pipeline).partition("Args:")[2].partition("Raises:")[0]
    docstring_names = re.findall(r"^    (\w+): (?!Internal)", args_section, re.MULTILINE)
    assert set(docstring_names) == {"rig", *keyword_types}

    api_reference = (pytestconfig.rootpath / "docs/python.md").read_text()
    keyword_list = re.search(r"takes (`rig`.*?`)\.\s", api_reference, re.DOTALL)[1]
    assert set(re.findall(r"`(\w+)`", keyword_list)) == {"rig", *keyword_types}


@pytest.mark.parametrize("options", [{}, {"crop": True, "size": (200, 200), "tint": True}])
def test_pushed_frames_equal_streamed_frames(tmp_path, rig_path, options):
    pairs = [
        (make_raw_frame(index) + 9 * index, render_demo_pair(index, (320, 256))[1])
        for index in range(15)
    ]
    for name, images in zip(("ir", "vi"), zip(*pairs, strict=True), strict=True):
        (tmp_path / name).mkdir()
        for index, image in enumerate(images):
            write_image(tmp_path / name / f"{index}.png", image)
    pipeline = Pipeline(rig=rig_path, **options)
    # Reuse the buffers as a driver does, so that each frame must own its pixels.
    thermal_buffer, visible_buffer = map(np.empty_like, pairs[0])
    pushed_frames = []
    for index, pair in enumerate(pairs):
        thermal_buffer[:], visible_buffer[:] = pair
        pushed_frames.append(pipeline.push(thermal_buffer, visible_buffer, time=index / 30))
    stream = Stream(tmp_path / "ir", tmp_path / "vi", rig_path, **options)
    for pushed, streamed in zip(pushed_frames, stream, strict=True):
        for name in ("fused", "ir", "bgr", "index", "time", "stamp_ns", "aligned", "skew"):
            assert np.array_equal(getattr(pushed, name), getattr(streamed, name)), name
        assert pushed.thermal.celsius is not None
        assert np.array_equal(pushed.thermal.celsius, streamed.thermal.celsius)


def test_frame_is_unchanged_when_caller_reuses_buffers():
    ir, bgr = render_demo_pair(0)
    expected_ir = ir.copy()
    expected_bgr = bgr.copy()
    frame = Pipeline(registered=True).push(ir, bgr)
    ir[:] = bgr[:] = 0
    assert np.array_equal(frame.ir, expected_ir)
    assert np.array_equal(frame.bgr, expected_bgr)


@given(
    angle_degrees=st.floats(-8, 8),
    scale=st.floats(1.5, 2.2),
    k1=st.floats(-0.1, 0.1),
    is_registered=st.booleans(),
    output_options=st.fixed_dictionaries(
        {"crop": st.booleans(), "size": st.sampled_from([None, (500, 200), (200, 300), (640, 512)])}
    ),
    rotate=st.sampled_from([0, 90]),
)
def test_output_points_map_back_to_both_cameras(
    max_model, angle_degrees, scale, k1, is_registered, output_options, rotate
):
    matrix = np.vstack([cv2.getRotationMatrix2D((80, 60), angle_degrees, scale), [0, 0, 1]])
    matrix[:2, 2] += 80, 68
    alignment = make_alignment(matrix, (160, 120), (320, 256), ir_lens=Lens(focal_px=200, k1=k1))
    rig = Rig(ir={"rotate": rotate}, alignment=None if is_registered else alignment)
    pipeline = Pipeline(rig, registered=True, model=max_model, **output_options)
    thermal = np.rot90(render_spot((120, 160), (100, 45)), rotate // 90)
    visible = render_spot((256, 320), (140, 150))

    frame = pipeline.push(thermal, np.zeros_like(visible))
    centroid = compute_centroid(frame.fused[..., 1])
    assert frame.to_thermal([centroid])[0] == pytest.approx((100, 45), abs=0.6)
    assert frame.ir.shape == frame.bgr.shape[:2]
    assert frame.to_visible(centroid) == pytest.approx(compute_centroid(frame.ir), abs=1)

    frame = pipeline.push(np.zeros_like(thermal), visible)
    centroid = compute_centroid(frame.fused[..., 1])
    assert frame.to_visible(centroid) == pytest.approx((140, 150), abs=0.6)


def test_output_point_maps_to_its_temperature(rig_path, max_model):
    raw = np.full((120, 160), round(283.15 / 0.04), np.uint16)
    raw[30:60, 20:32] = round(307.15 / 0.04)
    pipeline = Pipeline(rig_path, size=(640, 360), model=max_model)
    frame = pipeline.push(raw, np.zeros((256, 320, 3), np.uint8))
    threshold = (int(frame.fused.max()) + np.median(frame.ir)) / 2
    rows, columns = np.nonzero(frame.fused[..., 2] > threshold)
    x, y = frame.to_thermal([[columns.mean(), rows.mean()]])[0].round().astype(int)
    assert frame.thermal.celsius[y, x] == pytest.approx(34, abs=0.05)
    assert frame.to_thermal([]).shape == (0, 2)
    with pytest.raises(InputError, match="Nx2"):
        frame.to_thermal([1, 2, 3, 4])


def test_unaligned_or_missing_camera_draws_banner_and_rejects_point_mapping():
    pipeline = Pipeline()
    ir, bgr = render_demo_pair(0)
    unaligned = pipeline.push(ir, bgr)
    visible_only = pipeline.push(None, bgr)
    for frame, message in (unaligned, "not aligned"), (visible_only, "lost"):
        assert not frame.aligned and not np.array_equal(frame.fused[:8], bgr[:8])
        with pytest.raises(InputError, match=message):
            frame.to_thermal([[1, 2]])
    thermal_only = pipeline.push(resize_image(ir, (80, 64)), None)
    assert thermal_only.rgb_state == "lost"
    assert thermal_only.to_thermal([[100.5, 20.5]]).tolist() == [[50, 10]]
    # The demo rig is registered, as it is in a stream.
    assert Pipeline("demo").push(ir, bgr).aligned


def test_missing_timestamps_are_derived_or_read_from_clocks():
    pipeline = Pipeline(registered=True)
    pair = render_demo_pair(0)
    start_stamp_ns = time.time_ns()
    start_time = time.monotonic()
    frame = pipeline.push(*pair)
    assert start_stamp_ns <= frame.stamp_ns <= time.time_ns()
    assert start_time <= frame.time <= time.monotonic()
    frame = pipeline.push(*pair, stamp_ns=1700000000123456789)
    assert (frame.index, frame.stamp_ns, round(frame.time)) == (1, 1700000000123456789, 1700000000)
    assert pipeline.push(*pair, time=2.5).stamp_ns == 2_500_000_000


@pytest.mark.parametrize(
    ("thermal", "options", "message"),
    [
        ("a.png", {}, "NumPy"),
        (make_noise_image(3, 64, 64), {}, "shape"),
        (make_noise_image(8, 64), {}, "64x8"),
        (make_noise_image(64, 64, 3), {}, "no thermal palette"),
        (make_noise_image(64, 64, 3).astype(float), {}, "HxW"),
        (make_noise_image(64, 64), {"time": float("nan")}, "seconds"),
        (make_noise_image(64, 64), {"stamp_ns": 1.7e18}, "integer"),
    ],
)
def test_push_rejects_invalid_arguments_and_remains_usable(thermal, options, message):
    pipeline = Pipeline(registered=True)
    with pytest.raises(InputError, match=message):
        pipeline.push(thermal, make_noise_image(64, 64, 3), **options)
    assert pipeline.push(*render_demo_pair(0)).fused.shape == (128, 160, 3)


@pytest.mark.parametrize("dtype", [">u2", "i4", "f8"])
def test_push_accepts_raw_frames_of_other_dtypes(dtype):
    raw = make_raw_frame()
    visible = render_demo_pair(0, (160, 120))[1]
    expected = Pipeline(registered=True).push(raw, visible)
    actual = Pipeline(registered=True).push(raw.astype(dtype), visible)
    assert np.array_equal(actual.thermal.raw, make_raw_frame())
    assert np.abs(actual.fused.astype(int) - expected.fused).mean() < 3


@pytest.mark.parametrize(("gap_seconds", "should_reset"), [(0.1, False), (60, True), (-60, True)])
def test_timestamp_gap_resets_stages(gap_seconds, should_reset):
    def fuse_scene(pipeline, count_offset, timestamp):
        raw = make_raw_frame() + np.uint16(count_offset)
        return pipeline.push(raw, np.zeros(raw.shape, np.uint8), timestamp).fused

    without_history = fuse_scene(Pipeline(registered=True), 0, 0)
    pipeline = Pipeline(registered=True)
    fuse_scene(pipeline, 30, 0)
    assert np.array_equal(fuse_scene(pipeline, 0, gap_seconds), without_history) == should_reset


@given(st.sampled_from([8.7, 25, 30, 60]), st.floats(0.5, 70), st.randoms(use_true_random=True))
def test_rate_limiter_holds_target_rate_under_jitter(source_fps, max_fps, rng):
    rate_limiter = RateLimiter(max_fps)
    timestamps = [(index + rng.uniform(-0.1, 0.1)) / source_fps for index in range(600)]
    admitted_count = sum(map(rate_limiter.admit_frame, timestamps))
    assert admitted_count == pytest.approx(600 * min(max_fps / source_fps, 1), abs=2, rel=0.02)
    assert rate_limiter.admit_frame(-100)


def test_dropped_frames_are_not_decoded(tmp_path):
    ir_directory, visible_directory = write_pairs(tmp_path, 7)
    for index in (1, 2, 4, 5):
        path = visible_directory / f"{index}.png"
        assert path.is_file()
        path.write_text("not an image")
    stream = Stream(ir_directory, visible_directory, fps=10)
    assert [(frame.index, frame.time) for frame in stream] == [(0, 0), (1, 0.1), (2, 0.2)]


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("from_other_thread", [False, True])
def test_close_releases_sources_while_iterator_is_referenced(
    clips, monkeypatch, is_live, from_other_thread
):
    if is_live:
        monkeypatch.setattr(
            "duskfuse.runtime.cameras.reader.open_source",
            lambda _spec, is_thermal, _rig: FakeSource(is_thermal),
        )
    stream = Stream(*clips, registered=True, threads=1)
    initial_threads = set(threading.enumerate())

    def get_new_threads():
        return set(threading.enumerate()) - initial_threads

    with stream:
        frames = iter(stream)
        read_until(frames, lambda frame: frame.aligned)
        assert get_new_threads()
        if from_other_thread:
            threading.Thread(target=stream.close).start()
            wait_until(lambda: not get_new_threads())
    # `close` joins the sources' threads. An alignment check holds no source, and ends by itself.
    assert {thread.name for thread in get_new_threads()} <= {"align"}
    wait_until(lambda: not get_new_threads())
    assert not list(frames) and not list(islice(stream, 1))


def test_rejects_model_name_that_is_both_builtin_and_directory(tmp_path, monkeypatch):
    shutil.copytree(BUILTIN_BUNDLES_DIRECTORY / "mfra", tmp_path / "live")
    (tmp_path / "site.toml").write_text(
        "[rigs.a]\nir.source='demo://'\nrgb.source='demo://'\noutput.out='null'"
    )
    (tmp_path / "recipe.toml").write_text("base = 'fine-tune'\nstart_from = 'live'")
    hint = "Write builtin:live or ./live"
    assert hint in run_expect_error("serve", tmp_path / "site.toml")
    assert hint in run_expect_error("train", tmp_path / "recipe.toml", "--out", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    assert hint in run_expect_error("stream", "--rig=demo", "--model=live", "--out=null")
    fusers = Fuser(), Fuser("builtin:live"), Fuser("./live")
    assert [fuser.bundle.manifest.name for fuser in fusers] == ["live", "live", "mfra"]
