"""Saving an alignment to rig and site files."""

import os

import pytest
import tomlkit

from duskfuse import Stream
from duskfuse.runtime.alignment.geometry import make_identity_alignment
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.cameras.rig_editing import make_alignment_changes, save_rig_changes
from duskfuse.runtime.service.site import read_site
from tests.helpers import run_cli_in_process, run_expect_error, write_pairs

RIG_TEXT = """\
# The gate
[ir]
source = "ir" # beside this file
[rgb]
source = "vi"

[alignment] # by hand
# measured in May
rgb_from_ir = [[1, 0, 2], [0, 1, 0], [0, 0, 1]] # the matrix
ir_size_wh = [160, 128]
rgb_size_wh = [160, 128]
distance_m = 12 # to the fence
parallax_px = [5, 0]

[alignment.ir_lens] # wide
focal_px = 300
k1 = -0.01 # from the maker
k2 = 0

[alignment.rgb_lens]
focal_px = 300
k1 = 0.01
# The end
"""
# Each entry defines the rigs `gate` and `yard` in a different TOML syntax.
SITE_TEXTS = [
    "[rigs.gate]\nir.source = 'ir' #A\nrgb.source = 'vi'\n\n#B\n[rigs.yard]\nname = 'Y'\n",
    "[rigs.gate.ir]\nsource = 'ir' #A\n[rigs.yard]\n#B\n[rigs.gate.rgb]\nsource = 'vi'\n",
    "[rigs]\ngate = {ir = {source = 'ir'}, rgb.source = 'vi'} #A\n#B\nyard = {}\n",
    "rigs.gate.ir.source = 'ir' #A\nrigs.gate.rgb.source = 'vi'\n#B\nrigs.yard.name = 'Y'\n",
]


@pytest.fixture
def points_options(tmp_path):
    """`--points` for a 1 px horizontal shift. Matching images are written to `ir` and `vi`."""
    write_pairs(tmp_path, 1)
    rows = (f"{x},{y},{x + 1},{y}" for x in (10, 80, 150) for y in (10, 110))
    path = tmp_path / "points.csv"
    path.write_text("\n".join(rows))
    return "--points", path


@pytest.mark.parametrize("has_bom_and_crlf", [False, True])
def test_save_changes_only_estimated_keys(tmp_path, points_options, has_bom_and_crlf):
    original_text = "\ufeff" + RIG_TEXT.replace("\n", "\r\n") if has_bom_and_crlf else RIG_TEXT
    rig_path = tmp_path / "rig.toml"
    rig_path.write_bytes(original_text.encode())
    rig_path.chmod(0o640)
    owner = (1234, 4321) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown(rig_path, *owner)
    run_cli_in_process("align", "--save", rig_path, *points_options)
    old_lines = original_text.splitlines(keepends=True)
    new_lines = rig_path.read_bytes().decode().splitlines(keepends=True)
    assert [line[:11] for line in old_lines if line not in new_lines] == ["rgb_from_ir"]
    matrix_line, error_line = (line for line in new_lines if line not in old_lines)
    assert "# the matrix" in matrix_line
    assert error_line.startswith("error_px")
    stat = rig_path.stat()
    assert (stat.st_uid, stat.st_gid, stat.st_mode & 0o777) == (*owner, 0o640)


def test_save_to_other_directory_rewrites_relative_source_paths(tmp_path, points_options):
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text(RIG_TEXT)
    copy_path = tmp_path / "nested/directory/rig.toml"
    run_cli_in_process("align", "--rig", rig_path, "--save", copy_path, *points_options)
    assert rig_path.read_text() == RIG_TEXT
    assert "# beside this file" in copy_path.read_text()
    assert next(iter(Stream(rig=copy_path))).aligned


@pytest.mark.parametrize(
    "site_text", SITE_TEXTS, ids=["tables", "split-tables", "inline-tables", "dotted-keys"]
)
def test_save_updates_only_named_rig_of_site_file(tmp_path, points_options, site_text):
    site_path = tmp_path / "site.toml"
    site_path.write_text(site_text)
    error = run_expect_error("align", "--save", site_path, *points_options)
    assert "site.toml#NAME. The rigs are gate, yard" in error
    run_cli_in_process("align", "--save", f"{site_path}#gate", *points_options)
    rig = read_site(site_path).rigs["gate"]
    assert rig.alignment.visible_from_thermal[0][2] == pytest.approx(1)

    identity_alignment = make_identity_alignment((160, 128), (160, 128))
    save_rig_changes(rig, make_alignment_changes(identity_alignment))
    assert Rig.open(f"{site_path}#gate").alignment == identity_alignment
    saved_text = site_path.read_text()
    saved_values = tomlkit.parse(saved_text).unwrap()
    del saved_values["rigs"]["gate"]["alignment"]
    assert saved_values == tomlkit.parse(site_text).unwrap()
    assert "#A" in saved_text
    assert "#B" in saved_text


def test_baseline_option_sets_parallax_px(tmp_path, points_options):
    rig_path = tmp_path / "a.toml"
    sources = "--cam0", tmp_path / "ir", "--cam1", tmp_path / "vi"
    baseline_options = "--baseline", 0, -0.15, "--fov", 90
    run_cli_in_process("align", *sources, *points_options, "--save", rig_path, *baseline_options)
    # The focal length is 80 px, and the nearest object is assumed to be at 3 m.
    assert Rig.open(rig_path).alignment.parallax_px == (0, 80 * 0.15 / 3)
