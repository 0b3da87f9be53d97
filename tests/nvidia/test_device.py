"""The `CudaDevice` implementations, on the fake driver or, if available, on a real GPU."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from duskfuse import CudaError
from duskfuse.runtime.inference.backends.cuda import open_device
from tests.helpers import REPO_ROOT, make_noise_image
from tests.nvidia.install import BINDINGS_DIRECTORY

BUFFER_SIZE_BYTES = 5000


def open_torch_device():
    return pytest.importorskip("duskfuse.training.device").TorchDevice()


@pytest.fixture(
    params=[
        "driver",
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("torch", marks=pytest.mark.gpu),
    ]
)
def device(request):
    request.getfixturevalue("fake_driver" if request.param == "driver" else "gpu")
    return open_torch_device() if request.param == "torch" else open_device()


def assert_round_trip(device, use_graph):
    """Check an upload, a device copy and a download, launched as a CUDA graph if `use_graph`."""
    with device.make_current():
        host_source = device.allocate_pinned_memory(BUFFER_SIZE_BYTES)
        host_destination = device.allocate_pinned_memory(BUFFER_SIZE_BYTES)
        device_source = device.allocate_device_memory(BUFFER_SIZE_BYTES)
        device_destination = device.allocate_device_memory(BUFFER_SIZE_BYTES)

        def enqueue_copies():
            device.upload(device_source.address, host_source)
            device.copy(device_destination.address, device_source.address, BUFFER_SIZE_BYTES)
            device.download(host_destination, device_destination.address)

        launch_copies = device.capture_graph(enqueue_copies) if use_graph else enqueue_copies
        for seed in range(3):
            host_source[:] = make_noise_image(BUFFER_SIZE_BYTES, seed=seed)
            launch_copies()
            device.synchronize()
            assert np.array_equal(host_destination, host_source)
        rows = np.empty((5, 100), np.uint8)
        device.download_rows(rows, device_destination.address, 1000)
        device.synchronize()
        assert np.array_equal(rows, host_source.reshape(5, -1)[:, :100])


@pytest.mark.parametrize("use_graph", [False, True])
def test_copies_round_trip_in_any_thread(device, use_graph):
    assert_round_trip(device, use_graph)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(assert_round_trip, device, use_graph).result()


def test_failed_capture_returns_enqueue_function(device):
    def raise_cuda_error():
        raise CudaError("capture is not supported")

    with device.make_current():
        assert device.capture_graph(raise_cuda_error) is raise_cuda_error
    assert_round_trip(device, use_graph=True)


@pytest.mark.gpu
def test_capture_does_not_affect_other_threads(gpu):
    capturing_device, *other_devices = (open_torch_device() for _ in range(40))
    futures = []
    with ThreadPoolExecutor(1) as pool, capturing_device.make_current():

        def run_other_devices():
            for other_device in other_devices:
                futures.append(pool.submit(assert_round_trip, other_device, use_graph=False))
            wait(futures)

        capturing_device.capture_graph(run_other_devices)
    assert [future.exception() for future in futures] == [None] * 39


def test_oversized_allocation_raises_cuda_error(device):
    with pytest.raises(CudaError, match=r"(?i)MemAlloc|out of memory"), device.make_current():
        device.allocate_device_memory(1 << 45)


def test_frees_unreferenced_memory(fake_driver):
    gc.collect()
    allocation_count = fake_driver.get_variable("live_allocation_count")
    initial_count = allocation_count.value
    device = open_device()
    with device.make_current():
        memory = device.allocate_device_memory(BUFFER_SIZE_BYTES)
    assert allocation_count.value == initial_count + 1
    del memory
    assert_round_trip(device, use_graph=True)
    assert allocation_count.value == initial_count


def test_open_device_uses_installed_cuda_package(fake_driver, request):
    expected = "PyCudaDevice" if request.config.getoption("--pycuda") else "BindingsDevice"
    assert type(open_device()).__name__ == expected


def test_suite_passes_on_pycuda(fake_driver):
    library_directory = BINDINGS_DIRECTORY / "pycuda/lib"
    site_packages = library_directory / "python{}.{}/site-packages".format(*sys.version_info)
    if not site_packages.exists():
        pytest.skip(
            "needs PyCUDA: run .ci/test-dependencies, and use the Python of .python-version"
        )
    search_paths = {"LD_LIBRARY_PATH": library_directory, "PYTHONPATH": site_packages}
    # `on_pycuda` must match the name of this test, which would otherwise run itself recursively.
    excluded = "on_pycuda or 8.6 or 11.4 or end_to_end_graph or gpu_frames"
    selection = f"not ({excluded}) or (stay_on_device and raw)"
    subprocess.run(
        [sys.executable, "-m", "pytest", "tests/nvidia", "--pycuda", "-k", selection],
        cwd=REPO_ROOT,
        env=os.environ | search_paths,
        check=True,
    )
