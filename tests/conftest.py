import os
import sys
from contextlib import ExitStack, closing
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from duskfuse.runtime.inference.detection.detector import Detector
from tests.blob_detector import detect_blobs
from tests.helpers import DATA_DIRECTORY, render_demo_pair, write_video

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# Hypothesis also draws literals from the project's loaded modules, so the examples would depend on
# which tests a worker has already run.
mock.patch.object(providers, "_get_local_constants", providers.Constants).start()


def pytest_addoption(parser):
    parser.addoption("--only-gpu-skips", action="store_true", help="Fail any other skipped test.")
    parser.addoption("--pycuda", action="store_true", help="Hide cuda-bindings, to test PyCUDA.")


def pytest_configure(config):
    if config.getoption("--pycuda"):
        sys.modules["cuda.bindings"] = None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_strict = item.config.getoption("--only-gpu-skips")
    if is_strict and report.skipped and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"Only GPU tests may skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _isolate_engine_cache(tmp_path_factory):
    os.environ["DUSKFUSE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data_directory():
    if not DATA_DIRECTORY.is_dir():
        pytest.skip(f"needs the public data sets in {DATA_DIRECTORY} (see docs/architecture.md)")
    return DATA_DIRECTORY


@pytest.fixture(scope="session")
def fuser():
    from duskfuse import Fuser

    return Fuser(backend="onnxruntime")


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """The paths of a thermal and a visible video, of 40 frames each."""
    directory = tmp_path_factory.mktemp("clips")
    thermal_frames, visible_frames = zip(*map(render_demo_pair, range(40)), strict=True)
    return write_video(directory / "ir.mp4", thermal_frames), write_video(
        directory / "vi.mp4", visible_frames
    )


@pytest.fixture
def add_cleanup():
    """`add_cleanup(resource)` returns `resource`, and closes it when the test ends."""
    with ExitStack() as stack:
        yield lambda resource: stack.enter_context(closing(resource))


@pytest.fixture
def rtsp_server(add_cleanup):
    from tests.servers import RtspServer

    return add_cleanup(RtspServer())


@pytest.fixture
def cameras(rtsp_server, add_cleanup):
    from tests.servers import RtspPublisher, make_scene_renderer

    return [
        add_cleanup(RtspPublisher(rtsp_server, name, make_scene_renderer(name == "ir")))
        for name in ("ir", "rgb")
    ]


@pytest.fixture(scope="session")
def detector_path(tmp_path_factory):
    """The fake ONNX detector that reports red pixels as a person."""
    from tests.fake_detectors import write_detector  # This imports PyTorch, which is slow.

    return write_detector(tmp_path_factory.mktemp("detector") / "detector.onnx")


@pytest.fixture
def blob_detector_path(detector_path, monkeypatch):
    """A detector whose inference is replaced with `detect_blobs`."""
    monkeypatch.setattr(Detector, "detect_batch", detect_blobs)
    return detector_path
