"""Rig files, credentials in camera URLs, and V4L2 device discovery."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duskfuse import InputError, Stream
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.cameras.rig_editing import update_rig_file
from duskfuse.runtime.cameras.sources import devices
from duskfuse.runtime.cameras.sources.devices import V4l2Device
from duskfuse.runtime.core import urls
from tests.helpers import run_expect_error, write_pairs

BOSON = V4l2Device(
    Path("/dev/video0"), "Boson", "09cb:4007", {"y16": [(640, 512)], "yuyv": [(640, 512)]}
)
INFIRAY = V4l2Device(
    Path("/dev/video2"), "USB Camera", "0bda:5830", {"yuyv": [(256, 192), (256, 384)]}
)
WEBCAM = V4l2Device(Path("/dev/video4"), "Webcam", "0bda:5830", {"yuyv": [(640, 480)], "mjpeg": []})


@given(st.text(min_size=1).filter(lambda text: unquote(text) == text))
def test_any_password_survives_url_encoding_and_is_redacted(password):
    input_url = f"RTSP://admin:{password}@camera:554/main"
    encoded_url = urls.add_credentials(input_url)
    for url in (encoded_url, urls.add_credentials(encoded_url)):
        parts = urlsplit(url)
        assert unquote(parts.password) == password
        assert (parts.hostname, parts.path) == ("camera", "/main")
    assert urls.redact_url(input_url) == "RTSP://camera:554/main"


@pytest.mark.parametrize(
    "arguments",
    [
        ["--cam0", "rtps://admin:hunter2@127.0.0.1/a"],
        ["--cam0", "rtsp:/admin:hunter2@127.0.0.1/a"],
        ["rtsp://admin:hunter2@127.0.0.1/a"],
        ["--rig=demo", "--out", "rtmp://127.0.0.1/a?password=hunter2"],
        ["--rig", "rtsp://admin:hunter2@127.0.0.1/a"],
        ["--cam0", "admin:hunter2@127.0.0.1/a"],
        ["--cam0", "rtsp//admin:hunter2@127.0.0.1/a"],
        ["--cam0", "rtsp//admin:hunter2"],
        ["--cam0", "rtsp://admin:hunter2"],
        ["--cam0", "rtsp://john.doe:1234/hunter2@camera"],
        ["--rig=demo", "--out", "admin:hunter2@127.0.0.1/a.mp4"],
        ["--rig=demo", "--model", "admin:hunter2@127.0.0.1/a"],
    ],
)
def test_error_omits_password_in_invalid_argument(arguments):
    # The default output binds a fixed port, and an error about that port would pass trivially.
    output_options = [] if "--out" in arguments else ["--out", "null"]
    assert "hunter2" not in run_expect_error("stream", *arguments, *output_options)


@pytest.mark.parametrize(
    "line", ["password hunter2", "password = hunter2", "password: hunter2 = 1", "source hunter2"]
)
def test_toml_syntax_error_reports_line_number_but_not_content(tmp_path, line):
    (tmp_path / "rig.toml").write_text(f"[ir]\n{line}\n")
    with pytest.raises(InputError, match="line 2") as error:
        Rig.open(tmp_path / "rig.toml")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("address", "password", "host", "redacted_address"),
    [
        ("john.doe:1234/56@host/x", "1234/56", "host", "host/x"),
        ("admin:1234/56@host:554", "1234/56", "host", "host:554"),
        ("camera:554/x?pwd=S3@cret", None, "camera", "camera:554"),
        ("camera?pwd=S3@cret", None, "camera", "camera"),
        ("admin:a@camera/x?pwd=S3@cret", "a", "camera", "camera"),
        ("admin:Sale50%addon@camera/x", "Sale50%addon", "camera", "camera/x"),
        ("admin:100%41@camera/x", "100%41", "camera", "camera/x"),
        ("admin:p%40ss%25@[::1]:554/x", "p@ss%", "::1", "[::1]:554/x"),
    ],
)
def test_parses_and_redacts_url_credentials(address, password, host, redacted_address):
    parts = urlsplit(urls.add_credentials(f"rtsp://{address}"))
    assert (parts.password and unquote(parts.password), parts.hostname) == (password, host)
    assert urls.redact_url(f"rtsp://{address}") == f"rtsp://{redacted_address}"


def test_reads_rig_file_with_bom_crlf_and_relative_paths(tmp_path):
    write_pairs(tmp_path / "nuit d'été", 2)
    text = (
        '[ir]\nsource = "nuit d\'été/ir"\nrotate = 90\n[rgb]\nsource = "nuit d\'été/vi"\nfps = 5\n'
    )
    (tmp_path / "rig.toml").write_text(text, "utf-8-sig", newline="\r\n")
    for sources in (("ir", "rgb"), ("rgb", "ir")):
        _, frame = Stream(*sources, tmp_path / "rig.toml", registered=True)
        assert frame.thermal.image.shape == (160, 128)
        assert frame.ir.shape == (128, 160)
        assert frame.time == 0.2


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[ir]\nsorce = 'a'", "ir.sorce: unknown key"),
        ("[rgb]\npolarity = 'black-hot'", "rgb.polarity: unknown key"),
        ("[ir]\nrotate = 45", "ir.rotate"),
        ("[ir]\npassword = ['hunter2']", "ir.password"),
        ("format = 2", "Upgrade"),
        ("[alignment]\nrgb_from_ir = [[1,0,0],[1,0,0],[0,0,1]]", "no inverse"),
        ('[ir]\nsource = "C:\\Users\\me"', "single"),
    ],
)
def test_invalid_rig_error_states_cause_and_omits_password(tmp_path, text, expected_message):
    (tmp_path / "rig.toml").write_text(text)
    with pytest.raises(InputError, match=expected_message) as error:
        Rig.open(tmp_path / "rig.toml")
    assert "hunter2" not in str(error.value)


def test_rejects_name_that_is_both_builtin_and_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pairs(tmp_path, 1)
    (tmp_path / "demo").mkdir()
    (tmp_path / "demo/rig.toml").write_text("name = 'mine'")
    with pytest.raises(InputError, match=r"builtin:demo or \./demo"):
        Rig.open("demo")
    assert [Rig.open(name).name for name in ("./demo", "builtin:demo")] == ["mine", "demo"]
    with pytest.raises(InputError, match=r"Write \./ir"):
        Stream("ir", "vi")
    assert len(list(Stream("./ir", "vi"))) == 1


def test_discovers_cameras_and_generates_rig_template(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "list_devices", lambda: [INFIRAY, WEBCAM])
    assert devices.discover_camera(True) == INFIRAY.path
    assert devices.discover_camera(False) == WEBCAM.path
    monkeypatch.setattr(devices, "list_devices", lambda: [BOSON, INFIRAY, WEBCAM])
    with pytest.raises(InputError, match=r"video0 \(Boson\), /dev/video2"):
        devices.discover_camera(True)
    (tmp_path / "rig.toml").write_text(devices.make_rig_template([BOSON, INFIRAY, WEBCAM]))
    rig = Rig.open(tmp_path / "rig.toml")
    assert (rig.thermal.source, rig.visible.source) == ("/dev/video0", "/dev/video4")


def test_lists_devices_by_most_stable_symlink(monkeypatch, tmp_path):
    card_names = {"video0": "Lepton", "video1": None, "video2": "Twin", "video3": "Twin"}
    for node in card_names:
        (tmp_path / node).touch()
        for directory in ("by-id", "by-path"):
            (tmp_path / "v4l" / directory).mkdir(parents=True, exist_ok=True)
            (tmp_path / "v4l" / directory / f"usb-{node}").symlink_to(tmp_path / node)

    def query_fake_device(path):
        card_name = card_names[path.name]
        return V4l2Device(path, card_name, "", {"grey": []} if card_name else {})

    monkeypatch.setattr(devices, "query_device", query_fake_device)
    paths = [device.path.relative_to(tmp_path / "v4l") for device in devices.list_devices(tmp_path)]
    assert list(map(str, paths)) == ["by-id/usb-video0", "by-path/usb-video2", "by-path/usb-video3"]


def test_rejects_live_camera_paired_with_file(clips):
    with pytest.raises(InputError, match="cannot be synchronized"):
        Stream("/dev/video99", clips[1])


def test_at_sign_in_url_path_is_not_parsed_as_credentials():
    url = "rtsp://192.0.2.7:554/user=admin&password=p@hunter2"
    assert (urls.add_credentials(url), urls.redact_url(url)) == (url, "rtsp://192.0.2.7:554")


def test_updating_rig_file_preserves_permissions_and_symlink(tmp_path):
    target_path = tmp_path / "target.toml"
    target_path.write_text("[ir]\npassword = 'hunter2'\n")
    target_path.chmod(0o600)
    link_path = tmp_path / "rig.toml"
    link_path.symlink_to(target_path)
    update_rig_file(link_path, {"ir.delay_ms": 5})
    assert link_path.is_symlink()
    assert target_path.stat().st_mode & 0o777 == 0o600
    assert Rig.open(target_path).thermal.delay_ms == 5
