import signal

import numpy as np
import pytest

from duskfuse import InputError, Stream
from duskfuse.runtime.core.frames import CapturedFrame
from duskfuse.runtime.core.image_files import write_image
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.pipeline.pair_sampler import PairSampler
from duskfuse.runtime.service.recording import RecordingTrackSink
from duskfuse.training.data import find_examples
from tests.helpers import (
    make_raw_frame,
    probe_video,
    render_demo_pair,
    run_cli_in_process,
    run_expect_error,
    wait_until,
    write_video,
)
from tests.servers import CliProcess


def test_recording_replays_the_source_frames_and_is_accepted_as_a_rig(tmp_path):
    (tmp_path / "ir").mkdir()
    for index in range(18):
        write_image(tmp_path / f"ir/{index}.png", make_raw_frame(index) + 5 * index)
    write_video(tmp_path / "vi.mp4", [render_demo_pair(index)[1] for index in range(62)])
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text(
        "[ir]\nsource = 'ir'\nfps = 8.7\ndelay_ms = 20\nflip = 'vertical'\n"
        "kelvin_per_count = 0.04\n"
        "[rgb]\nsource = 'vi.mp4'\npassword = 'hunter2'"
    )
    recording_directory = tmp_path / "recording"
    record_command = ["record", f"--rig={rig_path}", f"--out={recording_directory}"]
    run_cli_in_process(*record_command)
    assert probe_video(recording_directory / "ir.mkv")["pix_fmt"] == "gray16le"
    assert "hunter2" not in (recording_directory / "rig.toml").read_text()

    replayed_frames = list(Stream(rig=recording_directory))
    assert len(replayed_frames) == 62
    for actual, expected in zip(replayed_frames, Stream(rig=rig_path), strict=True):
        assert actual.thermal.celsius is not None
        assert np.array_equal(actual.thermal.celsius, expected.thermal.celsius)
        assert np.array_equal(actual.bgr, expected.bgr)
        assert actual.skew == pytest.approx(expected.skew, abs=0.001)

    rig_option = f"--rig={recording_directory}"
    run_cli_in_process("validate", rig_option, "--frames=2", "--precision=fp16")
    run_cli_in_process("calibrate", rig_option, f"--out={tmp_path / 'model'}")
    assert len(find_examples(recording_directory)) == 62
    assert "--overwrite" in run_expect_error(*record_command)


def test_live_recording_is_readable_after_sigkill(cameras, add_cleanup, tmp_path):
    sources = "--cam0", cameras[0].url, "--cam1", cameras[1].url
    process = add_cleanup(CliProcess("record", *sources, "--out", tmp_path))
    visible_path = tmp_path / "rgb.mkv"
    wait_until(lambda: visible_path.exists() and visible_path.stat().st_size > 3e6)
    process.stop(signal.SIGKILL)
    assert "Zq9" not in (tmp_path / "rig.toml").read_text()
    with pytest.raises(InputError, match="not aligned"):
        list(Stream(rig=tmp_path))

    frames = [frame for frame in Stream(rig=tmp_path, registered=True) if frame.aligned]
    assert len(frames) > 20
    assert np.median([abs(frame.skew) for frame in frames]) < 0.02
    # Sampling covers the whole recording, although the file was never finalized.
    *_, (_, last_visible) = PairSampler(rig=tmp_path, registered=True).sample_aligned_pairs(4)
    assert any(np.array_equal(last_visible, frame.bgr) for frame in frames[len(frames) // 2 :])


def test_9_fps_recording_with_a_30_fps_header_replays_as_fused_frames(tmp_path):
    images = render_demo_pair(0)
    for camera_index, track_name in enumerate(("ir", "rgb")):
        track = RecordingTrackSink(tmp_path / f"{track_name}.mkv", 0, 30, "2027-01-02T10:15:00Z")
        for frame_index in range(40):
            timestamp = frame_index / 9 + 0.055 * camera_index
            track.write(CapturedFrame(LazyImage.from_array(images[camera_index]), timestamp))
        track.close()
    stream = Stream(tmp_path / "ir.mkv", tmp_path / "rgb.mkv")
    assert stream.fps == pytest.approx(9, rel=0.01)
    assert [frame.aligned for frame in stream] == [True] * 40
