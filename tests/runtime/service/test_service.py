import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import tomlkit

from duskfuse import DuskfuseError, Fuser, Stream, serve
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.platform_info import get_cache_directory
from duskfuse.runtime.pipeline.align import AlignStage
from duskfuse.runtime.pipeline.fuse import FusionStage
from duskfuse.runtime.pipeline.output_size import OutputSizeStage
from duskfuse.runtime.pipeline.overlay_stage import OverlayStage
from duskfuse.runtime.pipeline.parallax import ParallaxStage
from duskfuse.runtime.pipeline.preprocess import PreprocessStage
from duskfuse.runtime.service import job as job_module
from duskfuse.runtime.service import profiling, service
from duskfuse.runtime.service.job import HEARTBEAT_TIMEOUT_SECONDS, RigJob
from duskfuse.runtime.service.site import OutputConfig
from tests.helpers import (
    REPO_ROOT,
    find_executable,
    make_cli_command,
    probe_video,
    run_cli,
    run_expect_error,
    wait_until,
    write_pairs,
)
from tests.servers import CliProcess, send_request

UNIT_PATH = REPO_ROOT / "deploy/duskfuse.service"


@pytest.fixture
def unreachable_camera_url():
    """The URL of a loopback port that is bound but not listening, so connections are refused."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"rtsp://127.0.0.1:{bound_socket.getsockname()[1]}/camera"


@pytest.fixture
def notify_socket():
    """The receiving end of `NOTIFY_SOCKET`, in the abstract namespace."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind("")  # Linux assigns an unused abstract name.
        receiver.settimeout(60)
        yield receiver


def make_notify_environment(notify_socket):
    return {"NOTIFY_SOCKET": f"@{notify_socket.getsockname()[1:].decode()}"}


@pytest.fixture
def read_watchdog_messages(monkeypatch):
    """A function that returns what the next iteration of a one-job supervisor sends to systemd."""
    iterations = [[]]
    get_is_alive = RigJob.is_alive.fget

    def start_iteration(job):
        iterations.append([])
        return get_is_alive(job)

    def read_next_iteration():
        index = len(iterations)
        wait_until(lambda: len(iterations) > index + 1)
        return iterations[index]

    monkeypatch.setattr(RigJob, "is_alive", property(start_iteration))
    monkeypatch.setattr(service.systemd, "notify", lambda message: iterations[-1].append(message))
    return read_next_iteration


@contextmanager
def run_in_thread(function, *args, **kwargs):
    thread = threading.Thread(target=function, args=args, kwargs=kwargs)
    thread.start()
    try:
        yield
    finally:
        thread.join()


def format_live_rig(name, cameras, output):
    rig_table = {
        "registered": True,
        "output": output,
        "ir": {"source": cameras[0].url},
        "rgb": {"source": cameras[1].url},
    }
    return tomlkit.dumps({"rigs": {name: rig_table}})


def test_other_rigs_finish_when_one_fails(tmp_path):
    write_pairs(tmp_path / "good", 20)
    _, visible_directory = write_pairs(tmp_path / "bad", 20)
    (visible_directory / "3.png").write_text("corrupt")
    rig_tables = [
        f"[rigs.{name}]\nir.source = '{name}/ir'\n"
        f"rgb.source = '{name}/vi'\noutput.out = '{name}.mp4'\n"
        for name in ("bad", "good")
    ]
    site_path = tmp_path / "site.toml"
    site_path.write_text("".join(rig_tables))
    result = subprocess.run(make_cli_command("serve", site_path), capture_output=True, text=True)
    assert result.returncode == 1
    assert "The rig bad stopped" in result.stderr
    assert probe_video(tmp_path / "good.mp4")["nb_read_frames"] == "20"


def test_rigs_share_one_inference_session():
    fusers = [Stream(rig="demo", backend="onnxruntime").pipeline.fuser for _ in range(2)]
    first, second = [fuser.prepare_backend((64, 64)).numba_executor.session for fuser in fusers]
    assert first is not None
    assert first is second


def test_notifies_ready_and_the_watchdog_while_cameras_are_down(
    notify_socket, unreachable_camera_url, add_cleanup
):
    sources = "--cam0", unreachable_camera_url, "--cam1", unreachable_camera_url
    environment = os.environ | make_notify_environment(notify_socket)
    process = add_cleanup(CliProcess("stream", *sources, "--out", "null", env=environment))
    assert [notify_socket.recv(99) for _ in range(6)] == [b"READY=1"] + [b"WATCHDOG=1"] * 5
    process.wait_for_log("(?s)is lost.*is lost")
    assert process.stop(signal.SIGTERM) == 0
    assert process.log.count("is lost") == 2
    assert len(process.log.splitlines()) == 4


@pytest.mark.parametrize(
    ("blocked_method", "expected_messages"),
    [("_open_backend", ["WATCHDOG=1"]), ("fuse_roi", [])],
    ids=["engine build", "hang"],
)
def test_notifies_the_watchdog_during_an_engine_build_but_not_during_a_hang(
    monkeypatch, read_watchdog_messages, blocked_method, expected_messages
):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(job_module, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    fusion_service = service.FusionService()
    fusion_service.add_rig(Rig.open("demo"), OutputConfig(out=["null"]), REPO_ROOT)
    (job,) = fusion_service._jobs
    fuser = job.open().pipeline.fuser
    fuser._backend = None  # As on a GPU, the engine is then built at the first frame.
    original_method = getattr(fuser, blocked_method)
    blocked_event = threading.Event()
    unblock_event = threading.Event()

    def block_then_call(*args):
        blocked_event.set()
        unblock_event.wait()
        return original_method(*args)

    monkeypatch.setattr(fuser, blocked_method, block_then_call)
    with run_in_thread(fusion_service.run, 2, None, None):
        try:
            wait_until(blocked_event.is_set)
            assert read_watchdog_messages() == ["WATCHDOG=1"]
            clock.seconds += HEARTBEAT_TIMEOUT_SECONDS + 1
            assert read_watchdog_messages() == expected_messages
        finally:
            unblock_event.set()


def test_does_not_notify_the_watchdog_between_failed_engine_builds(
    cameras, monkeypatch, read_watchdog_messages, tmp_path
):
    build_attempts = []
    backoff_event = threading.Event()
    retry_event = threading.Event()
    stop_event = threading.Event()

    def fail_build(*args):
        build_attempts.append(args)
        raise DuskfuseError("TensorRT could not build the engine")

    class BlockingBackoff(service.ExponentialBackoff):
        def get_next_delay(self, error):
            backoff_event.set()
            retry_event.wait()
            return 0.1

    monkeypatch.setattr(Fuser, "prepare_backend", fail_build)
    monkeypatch.setattr(service, "ExponentialBackoff", BlockingBackoff)
    site_path = tmp_path / "site.toml"
    site_path.write_text(format_live_rig("gate", cameras, {"out": "null"}))
    with run_in_thread(serve, site_path, stop=stop_event):
        try:
            wait_until(backoff_event.is_set)
            assert read_watchdog_messages() == []
            assert len(build_attempts) == 1
            retry_event.set()
            wait_until(lambda: len(build_attempts) >= 2)
        finally:
            stop_event.set()
            retry_event.set()


def test_retries_rigs_that_fail_to_start_while_the_others_run(
    cameras, unreachable_camera_url, add_cleanup, tmp_path
):
    # This file prevents the creation of the output directory.
    (tmp_path / "disk").write_text("not mounted")
    site_path = tmp_path / "site.toml"
    site_path.write_text(
        format_live_rig("good", cameras, {"out": "web:0"})
        + format_live_rig("no_model", cameras, {"out": "web:0", "model": "custom"})
        + format_live_rig("no_disk", cameras, {"out": "disk/a.mp4"})
        + f"[rigs.no_password]\nir.source = '{unreachable_camera_url}'\n"
        + "ir.password_env = 'UNSET'\noutput.out = 'null'"
    )
    process = add_cleanup(CliProcess("serve", site_path))

    def get_health_code(rig_name):
        return send_request(process.address, f"/healthz?rig={rig_name}")[0]

    def is_fusing(rig_name):
        body = send_request(process.address, f"/healthz?rig={rig_name}")[1]
        return json.loads(body)[rig_name]["fusing"]

    wait_until(lambda: get_health_code("good") == 200 and is_fusing("no_disk"))
    process.wait_for_log("(?s)The rig no_model stopped.*The rig no_password stopped.*disk/a.mp4")
    for rig_name in ("no_model", "no_disk", "no_password"):
        assert get_health_code(rig_name) == 503
    for path in ("/status", "/metrics"):
        assert send_request(process.address, path)[0] == 200

    (tmp_path / "disk").unlink()
    staging_directory = shutil.copytree(REPO_ROOT / "runtime/bundles/live", tmp_path / "staging")
    staging_directory.rename(tmp_path / "custom")
    wait_until(lambda: get_health_code("no_model") == get_health_code("no_disk") == 200)
    assert process.stop() == 0
    assert int(probe_video(tmp_path / "disk/a.mp4")["nb_read_frames"]) > 0


@pytest.mark.parametrize("output_table", ["out = 'a.avi'", "model = 'missing'\nout = 'null'"])
def test_site_error_message_names_the_rig(tmp_path, output_table):
    site_path = tmp_path / "site.toml"
    site_path.write_text(
        "[rigs.gate]\nir.source = 'demo://'\nrgb.source = 'demo://'\n"
        f"[rigs.gate.output]\n{output_table}"
    )
    assert "The rig gate: " in run_expect_error("serve", site_path)


def test_second_run_writes_new_files_and_rejected_credentials_stop_no_other_sink(
    rtsp_server, cameras, tmp_path
):
    destinations = ["gate.mp4", "images/", rtsp_server.make_url("fused", "duskfuse", "wrong")]
    site_path = tmp_path / "site.toml"
    site_path.write_text(format_live_rig("gate", cameras, {"out": destinations}))
    # The second run must outlast the server's delay of a rejection, which is several seconds.
    frame_counts = [30, 160]
    for frame_count in frame_counts:
        result = run_cli("serve", site_path, "--frames", frame_count)
    videos = [probe_video(path) for path in tmp_path.glob("gate*.mp4")]
    assert sorted(int(video["nb_read_frames"]) for video in videos) == frame_counts
    image_counts = [len(list(path.glob("*.png"))) for path in tmp_path.glob("images*")]
    assert sorted(image_counts) == frame_counts
    assert result.stderr.count("rejected the credentials") == 1


def test_kernels_run_with_a_corrupt_or_full_numba_cache(tmp_path):
    script = "import duskfuse, numpy; duskfuse.GainControl()(numpy.eye(32), 0)"
    command = [sys.executable, "-c", script]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run(command, env=environment, check=True)
    for pattern in ("*.nbi", "*.nbc"):
        cache_paths = list(tmp_path.rglob(pattern))
        assert cache_paths
        for path in cache_paths:
            path.write_bytes(b"")
        subprocess.run(command, env=environment, check=True)
        assert all(path.stat().st_size for path in cache_paths)
    full_disk_script = 'mount -t tmpfs -o size=4k none "$0" && echo > "$0/full" && "$@"'
    full_disk_prefix = [find_executable("unshare"), "-rm", "sh", "-c", full_disk_script, tmp_path]
    subprocess.run([*full_disk_prefix, *command], env=environment, check=True)


def test_profile_attributes_each_stage_to_its_label(monkeypatch, tmp_path):
    # Each stage advances a simulated CPU clock by a different power of two.
    stage_ms = {
        PreprocessStage: 1,
        AlignStage: 2,
        ParallaxStage: 4,
        OutputSizeStage: 8,
        FusionStage: 16,
        OverlayStage: 32,
    }
    clock = SimpleNamespace(seconds=0)

    def add_simulated_time(stage_class):
        run_stage = stage_class.__call__

        def run_timed_stage(stage, context):
            run_stage(stage, context)
            clock.seconds += stage_ms[stage_class] / 1000

        monkeypatch.setattr(stage_class, "__call__", run_timed_stage)

    for stage_class in stage_ms:
        add_simulated_time(stage_class)
    fake_time = SimpleNamespace(
        monotonic=lambda: 0, thread_time=lambda: clock.seconds, process_time=lambda: clock.seconds
    )
    monkeypatch.setattr(profiling, "time", fake_time)
    thermal, visible = write_pairs(tmp_path, profiling.WARMUP_FRAME_COUNT + 3)
    report = profiling.profile_rig(1, cam0=thermal, cam1=visible)
    assert report["cpu_ms"] == pytest.approx(
        {
            "Reading and decoding": 0,
            "Conditioning": 1,
            "Checking the alignment": 2,
            "Parallax": 4,
            "Drawing": 8 + 32,
            "Warping and fusing": 16,
            "Encoding H.264": 0,
        }
    )


def test_systemd_analyze_accepts_the_unit(tmp_path):
    unit_path = tmp_path / UNIT_PATH.name
    unit_path.write_text(UNIT_PATH.read_text().replace("/opt/duskfuse", str(REPO_ROOT)))
    command = [find_executable("systemd-analyze"), "verify", unit_path]
    result = subprocess.run(command, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def read_unit_settings(root):
    """Return the words of each setting of the unit, with absolute paths moved under `root`."""
    settings = defaultdict(list)
    for key, value in re.findall(r"(?m)^(\w+)=(.*)", UNIT_PATH.read_text()):
        for word in shlex.split(value):
            settings[key].append(re.sub(r"(^|=)/", lambda match: f"{match[1]}{root}/", word))
    return settings


def test_unit_serves_the_documented_site_and_writes_only_to_its_own_directories(
    notify_socket, monkeypatch, tmp_path
):
    root = tmp_path / "root"
    settings = read_unit_settings(root)
    # systemd creates these directories, and makes the service's user their owner.
    writable_directories = [root / "var/lib" / name for name in settings["StateDirectory"]]
    writable_directories += [root / "var/cache" / name for name in settings["CacheDirectory"]]
    for directory in writable_directories:
        directory.mkdir(parents=True)
    # The user installs the package and writes the site file where the guide says.
    (root / "opt/duskfuse").mkdir(parents=True)
    (root / "opt/duskfuse/.venv").symlink_to(sys.prefix)
    guide = (REPO_ROOT / "docs/guide.md").read_text()
    site_path = root / re.search(r"`/(\S+/site\.toml)`", guide)[1]
    site_path.parent.mkdir(parents=True, exist_ok=True)
    thermal, visible = write_pairs(tmp_path / "input", 5)
    site_path.write_text(
        f"[rigs.gate]\nir.source = '{thermal}'\nrgb.source = '{visible}'\noutput.out = 'gate.mp4'"
    )
    # The service's user has no home directory. A regular file prevents its creation, even by root.
    (root / "home").touch()
    paths_before = set(root.rglob("*"))

    environment = dict(assignment.split("=", 1) for assignment in settings["Environment"])
    environment["HOME"] = str(root / "home/duskfuse")
    result = subprocess.run(
        settings["ExecStart"],
        cwd=settings["WorkingDirectory"][0],
        env=environment | make_notify_environment(notify_socket),
        capture_output=True,
        text=True,
        timeout=300,
    )

    assert result.returncode == 0, result.stderr
    assert notify_socket.recv(99) == b"READY=1"
    assert probe_video(site_path.with_name("gate.mp4"))["nb_read_frames"] == "5"
    for path in set(root.rglob("*")) - paths_before:
        assert any(map(path.is_relative_to, writable_directories)), path
    # Without `NUMBA_CACHE_DIR`, Numba would try to cache its kernels in the installation.
    assert list(root.glob("var/cache/**/*.nbi"))
    # A CPU builds no engine, so the engine cache is located rather than written.
    monkeypatch.delenv("DUSKFUSE_CACHE")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert any(map(get_cache_directory().is_relative_to, writable_directories))
