"""Loading, verifying and saving bundles."""

import json
import shutil

import onnx
import pytest

from duskfuse import DuskfuseError, Fuser, InputError
from duskfuse.runtime.inference.bundle import BUILTIN_BUNDLES_DIRECTORY, MANIFEST_FILENAME, Bundle

LIVE_DIRECTORY = BUILTIN_BUNDLES_DIRECTORY / "live"


@pytest.fixture
def bundle_directory(tmp_path):
    """A copy of `live`, in a directory whose name has a space and a non-ASCII character."""
    return shutil.copytree(LIVE_DIRECTORY, tmp_path / "my modèle")


def update_manifest(directory, **values):
    path = directory / MANIFEST_FILENAME
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("filename", sorted(path.name for path in LIVE_DIRECTORY.iterdir()))
def test_rejects_truncated_or_missing_file(bundle_directory, filename):
    path = bundle_directory / filename
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        Bundle.open(bundle_directory)
    path.unlink()
    with pytest.raises(InputError, match=r"damaged|not a model"):
        Bundle.open(bundle_directory)


def test_rejects_newer_format_before_validating_manifest(bundle_directory):
    update_manifest(bundle_directory, format=99, name=None)
    with pytest.raises(InputError, match="Upgrade"):
        Bundle.open(bundle_directory)


def test_rejects_manifest_path_outside_bundle(bundle_directory):
    update_manifest(bundle_directory, sha256={"../secret": ""})
    with pytest.raises(InputError, match="pattern"):
        Bundle.open(bundle_directory)


def test_ignores_extra_files_byte_order_mark_and_crlf(bundle_directory):
    (bundle_directory / "Thumbs.db").touch()
    manifest_path = bundle_directory / MANIFEST_FILENAME
    manifest_path.write_text(manifest_path.read_text(), "utf-8-sig", newline="\r\n")
    assert Bundle.open(bundle_directory) == Bundle.open("live")


def test_save_replaces_only_bundles_and_only_with_overwrite(bundle_directory, tmp_path):
    bundle = Bundle.open("live")
    # The existing bundle must differ from `bundle`, so that its replacement is observable.
    update_manifest(bundle_directory, name="previous")
    with pytest.raises(InputError, match="--overwrite"):
        bundle.save(bundle_directory)
    with pytest.raises(InputError, match="exists but has no"):
        bundle.save(tmp_path, overwrite=True)
    (bundle_directory / "notes.txt").touch()
    bundle.save(bundle_directory, overwrite=True)
    assert Bundle.open(bundle_directory) == bundle
    assert (bundle_directory / "notes.txt").exists()


@pytest.mark.parametrize("key", ["start", "end"])
def test_rejects_incorrect_subgraph_boundary(bundle_directory, key):
    boundary = json.loads((bundle_directory / MANIFEST_FILENAME).read_text())["cut"]
    nodes = onnx.load(bundle_directory / "fp32.onnx").graph.node
    intermediate_names = [node.output[0] for node in nodes]
    for tensor_name in ("nonexistent", "ir", "fused", *intermediate_names[5::20]):
        update_manifest(bundle_directory, cut=boundary | {key: tensor_name})
        with pytest.raises(DuskfuseError, match=r"`cut`|accuracy check"):
            Fuser(bundle_directory, "onnxruntime").prepare_backend((64, 64))
