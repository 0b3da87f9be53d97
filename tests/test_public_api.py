"""The names that `import duskfuse` provides."""

import subprocess
import sys

import pytest

import duskfuse
from tests.helpers import REPO_ROOT


def test_dir_lists_the_public_names_before_they_load():
    script = "import duskfuse; print(*dir(duskfuse))"
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "Stream" in names and names == sorted(duskfuse.__all__)


@pytest.mark.parametrize("name", duskfuse.__all__)
def test_every_public_name_loads(name):
    assert getattr(duskfuse, name).__name__ == name


def test_script_named_like_a_subpackage_can_import_from_it(tmp_path):
    (tmp_path / "export.py").write_text("from duskfuse import export_module")
    subprocess.run([sys.executable, "export.py"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "script", ["from duskfuse import Fuser; Fuser()", "import duskfuse.export.pytorch"]
)
def test_onnx_runtime_stores_no_telemetry(tmp_path, script):
    env = {"HOME": str(tmp_path), "PYTHONPATH": str(REPO_ROOT)}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
    assert not list(tmp_path.rglob(".onnxruntime"))
