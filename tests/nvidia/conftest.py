import ctypes
import subprocess
import sys
from pathlib import Path

import pytest

from duskfuse.runtime.core import platform_info
from duskfuse.runtime.inference.backends.tensorrt import _engines_by_plan
from tests.helpers import find_executable
from tests.nvidia.fake_tensorrt import clear_run_caches, make_fake_tensorrt
from tests.nvidia.install import BINDINGS_DIRECTORY, TENSORRT_RELEASES

DRIVER_SONAME = "libcuda.so.1"


@pytest.fixture(scope="package", autouse=True)
def _free_run_caches():
    yield
    clear_run_caches()


@pytest.fixture(scope="session")
def _driver_library(tmp_path_factory):
    """`driver.c`, loaded with the real driver's soname, so that later lookups resolve to it."""
    try:
        ctypes.CDLL(DRIVER_SONAME)
    except OSError:
        source_path = Path(__file__).with_name("driver.c")
        library_path = tmp_path_factory.mktemp("cuda") / DRIVER_SONAME
        flags = "-shared", "-fPIC", f"-Wl,-soname,{DRIVER_SONAME}"
        command = [find_executable("gcc"), *flags, source_path, "-o", library_path]
        subprocess.run(command, check=True)
        return ctypes.CDLL(str(library_path))
    pytest.skip(f"the real {DRIVER_SONAME} is installed, so the fake cannot load; use `-m gpu`")


@pytest.fixture
def fake_driver(_driver_library):
    """The fake CUDA driver, which reports one GPU until the test ends.

    Its `get_variable(name)` returns an `int` global of `driver.c` as a writable `ctypes.c_int`.
    """
    driver = _driver_library
    driver.get_variable = lambda name: ctypes.c_int.in_dll(driver, name)
    driver.get_variable("gpu_count").value = 1
    driver.get_variable("cuda_version").value = 13000
    yield driver
    driver.get_variable("gpu_count").value = 0
    driver.get_variable("injected_error").value = 0


@pytest.fixture
def install_fake_tensorrt(fake_driver, monkeypatch, tmp_path):
    """A function that makes a fake of `release` the importable TensorRT, and returns the fake."""
    # The accuracy check's reference uses every core, and its idle threads spin-wait.
    monkeypatch.setattr(platform_info, "get_cpu_count", lambda: 1)

    def install_release(release):
        if not (BINDINGS_DIRECTORY / f"tensorrt-{release}.json").exists():
            pytest.skip("needs TensorRT's bindings: run .ci/test-dependencies")
        module = make_fake_tensorrt(release, fake_driver)
        monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setenv("DUSKFUSE_CACHE", str(tmp_path / "cache"))
        # An engine of an earlier test may have the same plan, but belongs to another fake.
        _engines_by_plan.clear()
        return module

    return install_release


@pytest.fixture(params=TENSORRT_RELEASES)
def fake_trt(request, install_fake_tensorrt):
    """A fake of each supported TensorRT release."""
    return install_fake_tensorrt(request.param)


@pytest.fixture
def jetpack_trt(install_fake_tensorrt):
    """A fake of TensorRT 10.3, for tests that do not depend on the release."""
    return install_fake_tensorrt("10.3")


@pytest.fixture
def gpu():
    """The name of the real GPU. The test is skipped if there is none."""
    return platform_info.get_gpu_name() or pytest.skip("needs an NVIDIA GPU")
