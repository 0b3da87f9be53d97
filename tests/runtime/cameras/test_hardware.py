"""Hardware codec paths, with software codecs substituted behind the real GStreamer and PyAV."""

import os
from contextlib import closing

import av
import pytest

from duskfuse import Stream
from duskfuse.runtime.cameras.formats import hardware, jetson
from duskfuse.runtime.cameras.sources.video import VideoSource
from duskfuse.runtime.core import platform_info
from duskfuse.runtime.sinks import h264
from tests.helpers import find_executable, probe_video, read_until, run_ffmpeg

FRAME_COUNTS = {"reordered.mp4": 30, "no_b_frames.ts": 30, "hevc.mkv": 30, "trimmed.mp4": 25}
SOFTWARE_DECODER = "avdec_h264 max-threads=1"
FALLBACK_LOG_TEXT = "Falling back"


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hd")
    source = "-f", "lavfi", "-i", "testsrc2=size=1280x720", "-frames:v", 30, "-g", 12
    options = "-preset", "veryfast", "-colorspace", "bt709"
    reordered_path = directory / "reordered.mp4"
    run_ffmpeg(*source, *options, reordered_path)
    run_ffmpeg(*source, *options, "-c:v", "libx264", "-bf", 0, directory / "no_b_frames.ts")
    run_ffmpeg(*source, *options, "-c:v", "libx265", directory / "hevc.mkv")
    run_ffmpeg("-ss", 0.2, "-i", reordered_path, "-c", "copy", directory / "trimmed.mp4")
    return directory


def read_thumbnails(path):
    """Return the timestamp and thumbnail bytes of each frame, and check that none is missing."""
    thumbnails = [
        (capture.time, capture.lazy_image.make_thumbnail().tobytes())
        for capture in VideoSource(path).iter_captures()
    ]
    assert len(thumbnails) == FRAME_COUNTS[path.name]
    return thumbnails


@pytest.fixture(autouse=True)
def empty_probe_cache(monkeypatch, caplog):
    caplog.set_level("INFO", "duskfuse")
    monkeypatch.setattr(hardware, "_probe_results", {})


@pytest.fixture
def emulate_jetson(monkeypatch):
    """A function that makes the platform a Jetson whose decoder is the GStreamer `elements`."""
    find_executable("gst-launch-1.0")

    def patch_platform(elements=SOFTWARE_DECODER):
        monkeypatch.setattr(platform_info, "is_jetson", lambda: True)
        monkeypatch.setattr(jetson, "DECODER_PIPELINE", elements)

    return patch_platform


@pytest.mark.parametrize("name", FRAME_COUNTS)
def test_jetson_decoder_matches_software_frames_and_timestamps(
    video_directory, emulate_jetson, caplog, name
):
    expected = read_thumbnails(video_directory / name)
    emulate_jetson("avdec_h265 max-threads=1" if "hevc" in name else SOFTWARE_DECODER)
    caplog.clear()
    assert read_thumbnails(video_directory / name) == expected
    # The trimmed file's first keyframe is discarded, so the probe has no reference frame.
    expected_decoder = "the CPU" if name == "trimmed.mp4" else "Jetson's decoder"
    assert f"Using {expected_decoder}" in caplog.text
    assert FALLBACK_LOG_TEXT not in caplog.text


@pytest.mark.parametrize(
    ("elements", "expected_log_text"),
    [
        ("nvv4l2decoder", "failed the probe"),
        (f"{SOFTWARE_DECODER} ! videobalance saturation=0.9", "differs from software decoding"),
        (f"{SOFTWARE_DECODER} ! identity error-after=17", FALLBACK_LOG_TEXT),
    ],
)
@pytest.mark.parametrize("name", ["reordered.mp4", "no_b_frames.ts"])
def test_falls_back_to_software_without_losing_frames(
    video_directory, emulate_jetson, caplog, elements, expected_log_text, name
):
    expected = read_thumbnails(video_directory / name)
    emulate_jetson(elements)
    assert read_thumbnails(video_directory / name) == expected
    assert expected_log_text in caplog.text


def test_rtsp_cameras_use_jetson_decoder(cameras, rtsp_server, emulate_jetson, caplog, monkeypatch):
    emulate_jetson()
    monkeypatch.setattr(hardware, "MIN_HARDWARE_DECODE_PIXELS", 0)
    with Stream(rtsp_server.make_url("ir"), rtsp_server.make_url("rgb"), registered=True) as stream:
        read_until(stream, lambda frame: frame.aligned and frame.index > 40)
    assert caplog.text.count("Using Jetson's decoder") == 2
    assert FALLBACK_LOG_TEXT not in caplog.text


def test_first_keyframe_without_pts_does_not_disable_hardware(
    video_directory, emulate_jetson, caplog
):
    emulate_jetson()
    with av.open(video_directory / "no_b_frames.ts") as container:
        packets = list(container.demux())
        packets[0].pts = None  # The first packet of a network connection may have no PTS.
        context = container.streams.video[0].codec_context
        with closing(hardware.AutoSelectDecoder(context, "camera", is_live=True)) as decoder:
            assert sum(len(decoder.decode(packet)) for packet in packets) >= 29
    assert "Using Jetson's decoder" in caplog.text


def test_probes_nvdec_when_gpu_is_present(video_directory, monkeypatch, caplog):
    path = video_directory / "reordered.mp4"
    expected = read_thumbnails(path)
    if not platform_info.get_gpu_name():
        monkeypatch.setattr(platform_info, "get_gpu_name", lambda: "A GPU")
        assert read_thumbnails(path) == expected
        assert "NVDEC failed the probe" in caplog.text
        monkeypatch.setattr(hardware, "HWAccel", lambda *_, **__: None)
        hardware._probe_results.clear()
    original_decode = hardware.NvdecDecoder.decode

    def decode_to_nv12(decoder, packet):
        """Output NV12, as the real NVDEC does."""
        return [frame.reformat(format="nv12") for frame in original_decode(decoder, packet)]

    monkeypatch.setattr(hardware.NvdecDecoder, "decode", decode_to_nv12)
    assert read_thumbnails(path) == expected
    assert "Using NVDEC" in caplog.text


def test_jetson_encoder_repeats_headers_adds_color_tags_and_ignores_stdout_banner(
    emulate_jetson, monkeypatch, tmp_path, caplog
):
    emulate_jetson()
    wrapper_path = tmp_path / "gst-launch-1.0"
    wrapper_path.write_text(
        f'#!/bin/sh\necho Opening in BLOCKING MODE\nexec {find_executable(wrapper_path.name)} "$@"'
    )
    wrapper_path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    # This encoder writes no color tags, and emits its parameter sets only once.
    elements = (
        "x264enc tune=zerolatency key-int-max=9 option-string=colormatrix=undef"
        " ! video/x-h264,stream-format=avc"
    )
    monkeypatch.setattr(h264, "JETSON_ENCODER_ELEMENTS", elements)
    output_path = tmp_path / "a.h264"
    container = av.open(str(output_path), "w")
    with closing(h264.create_fastest_encoder(container, (326, 250), 30, None)) as encoder:
        for _, frame in zip(range(60), Stream(rig="demo", size=(326, 250)), strict=False):
            encoder.write(frame)

    assert probe_video(output_path)["color_space"] == "smpte170m"
    bitstream = output_path.read_bytes()
    assert b"BLOCKING" not in bitstream
    sps_count = bitstream.count(b"\0\0\1\x67")
    assert sps_count > 3
    assert "Using Jetson's encoder to encode 326x250" in caplog.text
