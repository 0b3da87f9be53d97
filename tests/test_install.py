"""Installs from a wheel and from a git URL, used as a user would outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from duskfuse.runtime.core.config import read_toml
from tests.helpers import REPO_ROOT, find_executable, get_test_dependency, probe_video

pytestmark = pytest.mark.slow

NOBODY_UID = 65534
IS_ROOT = os.geteuid() == 0
PACKAGE_DATA_SAMPLES = (
    "duskfuse/py.typed",
    "web/page/page.js",
    "configs/mfra/paper.toml",
    "configs/live.toml",
    "densexmer/int8.onnx",
)
TYPED_SCRIPT = """
from duskfuse import Fuser, Pipeline, Stream
Stream("ir", "rgb", detect="x", precision="int8", follow="visible")
Stream(detec="x")  # rejected
Stream(precision="int9")  # rejected
Pipeline(backend="tensorflow")  # rejected
Fuser(precision="int9")  # rejected
from duskfuse import Streem  # rejected
"""


def run_process(*arguments, **options):
    options.setdefault("env", os.environ | {"PYTHONPATH": ""})
    return subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)


def run_checked(*arguments, **options):
    result = run_process(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def workspace():
    """A directory that any user can enter, with a git repository of the source and a venv."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        directory.chmod(0o755)
        source = directory / "source"
        paths = run_checked("git", "ls-files", "-co", "--exclude-standard", cwd=REPO_ROOT)
        for path in paths.splitlines():
            (source / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO_ROOT / path, source / path, follow_symlinks=False)
        git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test"
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
            run_checked(*git, *arguments)
        # Another user cannot run an interpreter in root's home directory.
        python = "/usr/bin/python3" if IS_ROOT else sys.executable
        run_checked(python, "-m", "venv", directory / "env")
        yield directory


@pytest.fixture(scope="module", params=["wheel", "git"])
def bin_directory(request, workspace):
    """The scripts of an environment with a base install."""
    pip = workspace / "env/bin/pip"
    requirement = f"git+file://{workspace}/source"
    if request.param == "wheel":
        run_checked(pip, "wheel", "--no-deps", "-w", workspace / "wheels", workspace / "source")
        (requirement,) = (workspace / "wheels").iterdir()
    run_checked(pip, "uninstall", "-y", "duskfuse")
    run_checked(pip, "install", requirement)
    return pip.parent


@pytest.mark.parametrize("has_home", [False, True])
def test_read_only_install_runs_without_pytorch(workspace, bin_directory, clips, has_home):
    assert "torch" not in run_checked(bin_directory / "pip", "list")
    directory = Path(tempfile.mkdtemp(dir=workspace))
    directory.chmod(0o777)
    for clip in clips:
        shutil.copy(clip, directory)
    options = {"cwd": directory, "env": {"HOME": str(directory) if has_home else "/nonexistent"}}
    if IS_ROOT:
        options |= {"user": NOBODY_UID, "group": NOBODY_UID}
    duskfuse = bin_directory / "duskfuse"
    stream = bin_directory / "python", "-m", "runtime.stream"
    sources = "--cam0", "ir.mp4", "--cam1", "vi.mp4"

    run_checked(duskfuse, "stream", "--rig=demo", "--frames=3", "--out=web:0", **options)
    run_checked(*stream, *sources, "--out=fused.mp4", **options)
    assert probe_video(directory / "fused.mp4")["nb_read_frames"] == "40"
    report = run_checked(duskfuse, "validate", *sources, "--frames=2", "--html=a.html", **options)
    assert "not installed" in report
    training = run_process(duskfuse, "train", "--out=run", **options)
    assert 'pip install ".[train]"' in training.stderr


def test_install_adds_only_duskfuse_and_the_entry_module(bin_directory):
    paths = run_checked(bin_directory / "pip", "show", "-f", "duskfuse").partition("Files:")[2]
    modules = re.findall(r"(\S+\.py)$", paths, re.MULTILINE)
    assert [path for path in modules if not path.startswith("duskfuse/")] == ["runtime/stream.py"]
    for sample in PACKAGE_DATA_SAMPLES:
        assert sample in paths


@pytest.mark.parametrize("filename", ["{}.py", "{}/__init__.py", "{}/user_module.py"])
def test_user_modules_do_not_conflict_with_the_install(bin_directory, tmp_path, filename):
    lines = ["from duskfuse import Fuser, Stream", "import duskfuse.cli", "Fuser()"]
    for name in ("runtime", "export", "calibration", "training"):
        path = tmp_path / filename.format(name)
        path.parent.mkdir(exist_ok=True)
        path.write_text("is_user_module = True")
        module_name = f"{name}.user_module" if path.stem == "user_module" else name
        lines.append(f"from {module_name} import is_user_module")
    (tmp_path / "main.py").write_text("\n".join(lines))
    run_checked(bin_directory / "python", "main.py", cwd=tmp_path)


def test_mypy_rejects_misspelled_names_and_values(bin_directory, tmp_path):
    (tmp_path / "main.py").write_text(TYPED_SCRIPT)
    environment = f"--python-executable={bin_directory / 'python'}"
    report = run_process(sys.executable, "-m", "mypy", environment, "main.py", cwd=tmp_path).stdout
    lines = enumerate(TYPED_SCRIPT.splitlines(), 1)
    expected = [f"main.py:{number}" for number, line in lines if line.endswith("# rejected")]
    assert re.findall(r"(\S+): error:", report) == expected, report


def test_unsupported_python_is_told_the_supported_versions(workspace):
    python = find_executable("python3.15")
    run_checked(python, "-m", "venv", workspace / "unsupported")
    result = run_process(workspace / "unsupported/bin/pip", "install", workspace / "source")
    assert result.returncode != 0
    assert re.search(r"requires a different Python.*<3\.15,>=3\.10", result.stderr), result.stderr


def test_source_without_symbolic_links_is_rejected(workspace, tmp_path):
    source = shutil.copytree(workspace / "source", tmp_path / "source", symlinks=True)
    (source / "duskfuse/runtime").unlink()
    (source / "duskfuse/runtime").write_text("../runtime")
    result = run_process(workspace / "env/bin/pip", "wheel", "--no-deps", source, cwd=tmp_path)
    assert result.returncode != 0 and "symbolic links" in result.stderr


@pytest.mark.parametrize("python_version", ["3.10", "3.12"])
def test_every_base_dependency_has_an_aarch64_wheel(python_version):
    dependencies = read_toml(REPO_ROOT / "pyproject.toml")["project"]["dependencies"]
    requirements = [line.partition(";")[0] for line in dependencies if "'tegra' not in" not in line]
    # JetPack 6 has glibc 2.35.
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 36)]
    platforms.append("--platform=manylinux2014_aarch64")
    dry_run = "install", "--dry-run", "--ignore-installed", "--only-binary=:all:", "--target=unused"
    version = f"--python-version={python_version}"
    output = run_checked(sys.executable, "-m", "pip", *dry_run, version, *platforms, *requirements)
    assert "onnxruntime" in output.rpartition("Would install")[2]


def test_documented_steps_install_with_jetpack_6_pip_and_setuptools(workspace):
    environment = workspace / "jetpack"
    pip = environment / "bin/pip"
    source = shutil.copytree(workspace / "source", workspace / "clone", symlinks=True)
    python = get_test_dependency("ubuntu-22.04/bin/python")
    run_checked(python, "-m", "venv", "--system-site-packages", environment)
    run_checked(pip, "install", "pip==22.0.2", "setuptools==59.6.0")
    result = run_process(pip, "install", "--no-deps", source)
    assert result.returncode != 0 and "--upgrade pip" in result.stderr

    manual = (REPO_ROOT / "docs/install.md").read_text().partition("## Jetson")[2]
    for step in re.findall(r"(?m)^\.venv/bin/pip (.*)", manual):
        run_checked(pip, *shlex.split(step, comments=True), "--no-deps", cwd=source)
    assert (environment / "bin/duskfuse").exists() and "python3-libnvinfer" in manual
