import json

import cv2
import numpy as np
import pytest

from duskfuse.runtime.core.image_files import write_image
from tests.helpers import (
    decode_video,
    make_raw_frame,
    run_cli_in_process,
    run_expect_error,
    wait_until,
)
from tests.runtime.service.event_helpers import RIG_TOML, read_events
from tests.servers import (
    CliProcess,
)


def test_one_pedestrian_emits_one_entered_and_one_left_event(pedestrian_command, tmp_path):
    events_path = tmp_path / "new directory/é.jsonl"
    arguments = [*pedestrian_command, f"--events={events_path}"]
    for _ in range(2):  # The second run appends to the file.
        run_cli_in_process(*arguments)
    entered, left, *second_run_events = read_events(events_path)
    assert len({event.pop("id") for event in (entered, left, *second_run_events)}) == 4
    assert [entered, left] == second_run_events
    assert (entered["count"], left["count"]) == (1, 0)
    assert [(event["rig"], event["zone"], event["kind"]) for event in second_run_events] == [
        ("gate", "drive", "entered"),
        ("gate", "drive", "left"),
    ]
    assert entered["class"] == "person"
    assert entered["time"] == pytest.approx(40 / 30, abs=0.2)
    assert left["time"] == pytest.approx(80 / 30 + 2, abs=0.2)


def test_rejects_configuration_errors_that_would_disable_an_alarm(pedestrian_command, tmp_path):
    events_option = "--events", tmp_path / "events.jsonl"
    assert "requires a detector" in run_expect_error(*pedestrian_command[:-2], *events_option)
    rig_path = tmp_path / "rig.toml"
    for rig_toml, expected in [
        (RIG_TOML.replace("Person", "persn"), "persn, which the detector does not support"),
        (RIG_TOML.replace('classes = "person"', ""), "zones.roof: the zone has no trigger"),
        (RIG_TOML.replace("320, 20", "160, 0"), "are collinear"),
    ]:
        rig_path.write_text(rig_toml)
        assert expected in run_expect_error(*pedestrian_command, "--rig", rig_path, *events_option)
    for destination in ("events.txt", "mqt://me:Zq9@127.0.0.1", "mqtt://me:Zq9@127.0.0.1:99999"):
        message = run_expect_error(*pedestrian_command, "--events", destination, cwd=tmp_path)
        assert "--events" in message
        assert "Zq9" not in message


def test_emits_rig_fault_when_a_rig_fails_to_start(rtsp_server, add_cleanup, tmp_path):
    site_path = tmp_path / "site.toml"
    site_path.write_text(
        "[rigs.yard]\n"
        f'ir.source = "{rtsp_server.make_url("ir")}"\n'
        f'rgb.source = "{rtsp_server.make_url("rgb")}"\n'
        'output = { out = "null", model = "missing-model", events = "log/events.jsonl" }'
    )
    add_cleanup(CliProcess("serve", site_path))
    (event,) = wait_until(lambda: read_events(tmp_path / "log/events.jsonl"))
    assert (event["rig"], event["kind"]) == ("yard", "rig_fault")
    assert "missing-model" in event["reason"]


def test_each_events_option_receives_every_event(pedestrian_command, tmp_path):
    paths = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    run_cli_in_process(*pedestrian_command, "--events", paths[0], "--events", paths[1])
    assert len(read_events(paths[0])) == 2
    assert read_events(paths[0]) == read_events(paths[1])


@pytest.mark.parametrize("segment_options", [(), ("--segment=1",)])
def test_event_names_its_snapshot_and_its_frame_in_the_recording(
    pedestrian_command, tmp_path, segment_options
):
    arguments = "--events=events.jsonl", "--snapshots=alarm images", "--out=gate.mp4"
    run_cli_in_process(*pedestrian_command, *arguments, *segment_options, cwd=tmp_path)
    entered, left = read_events(tmp_path / "events.jsonl")
    assert "snapshot" not in left

    frames = decode_video(entered["recording"], (320, 192))
    red_columns = np.flatnonzero(frames[round(30 * entered["offset_seconds"])][100, :, 2] > 128)
    assert red_columns[0] == pytest.approx(3 * round(30 * entered["time"]) - 30, abs=1)

    (snapshot_path,) = (tmp_path / "alarm images").iterdir()
    assert entered["snapshot"] == str(snapshot_path)
    thermal, visible = np.hsplit(cv2.imread(str(snapshot_path)).astype(int), 2)
    box_left = round(1.5 * entered["box"][0])
    for panel in thermal, visible:
        assert panel[180, box_left - 2 : box_left + 3, 1].max() > 120  # The box is green.
    assert visible[180, box_left + 15, 2] > 200 > 50 > thermal[180, box_left + 15, 2]


def test_snapshots_stay_within_their_limit_and_other_files_are_kept(pedestrian_command, tmp_path):
    old_path, other_path = tmp_path / f"{'0' * 32}.jpg", tmp_path / "holiday.jpg"
    for path in old_path, other_path:
        path.write_bytes(bytes(99_000))
    run_cli_in_process(*pedestrian_command, "--snapshots", tmp_path, "--snapshots-gb=0.0001")
    assert not old_path.exists()
    assert other_path.exists()
    assert len(list(tmp_path.iterdir())) == 2


def test_closes_the_alarms_and_faults_that_a_crashed_run_left_open(pedestrian_command, tmp_path):
    common = {"rig": "gate", "zone": "drive", "time": 1.0}
    earlier_events = [
        common | {"kind": "entered", "class": "car"},  # Format 1 of the events has no id.
        common | {"kind": "entered", "class": "dog", "id": "1"},
        common | {"kind": "left", "class": "dog", "id": "2"},
        common | {"kind": "hot", "rig": "other"},
        common | {"kind": "camera_fault", "zone": None, "camera": "ir"},
    ]
    lines = [*map(json.dumps, earlier_events), "[1]", '{"rig": "gate", "ti']
    path = tmp_path / "events.jsonl"
    path.write_text("\ufeff" + "\r\n".join(lines))
    run_cli_in_process(*pedestrian_command, "--events", path)
    new_events = [json.loads(line) for line in path.read_text().splitlines()[len(lines) :]]
    assert [event["kind"] for event in new_events] == ["left", "camera_ok", "entered", "left"]
    assert new_events[0]["class"] == "car"
    assert "unexpectedly" in new_events[0]["reason"]


def test_one_hot_still_in_a_directory_starts_an_alarm(tmp_path):
    for index in range(5):
        raw_frame = make_raw_frame(index) + 22_000
        raw_frame[50:53, 30:33] += 20_000 * (index == 2)
        for name, image in ("ir", raw_frame), ("vi", np.zeros((120, 160, 3), np.uint8)):
            (tmp_path / name).mkdir(exist_ok=True)
            write_image(tmp_path / name / f"{index}.png", image)
    (tmp_path / "rig.toml").write_text(
        "ir.kelvin_per_count = 0.01\n"
        "zones.pile = { polygon = [[0, 0], [80, 0], [80, 120], [0, 120]], above_celsius = 80 }"
    )
    arguments = "--cam0=./ir", "--cam1=vi", "--rig=rig.toml", "--out=null", "--events=events.jsonl"
    run_cli_in_process("stream", *arguments, cwd=tmp_path)
    hot, closing_event = read_events(tmp_path / "events.jsonl")
    assert (hot["kind"], hot["time"]) == ("hot", pytest.approx(2 / 30))
    assert closing_event["reason"] == "the stream ended"
