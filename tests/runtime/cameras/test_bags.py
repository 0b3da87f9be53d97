"""ROS bags as input and output, and the example ROS 2 node."""

import csv
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import cv2
import numpy as np
import pytest
from mcap.reader import make_reader
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_typestore

from duskfuse import InputError, Pipeline, Stream
from tests.helpers import (
    REPO_ROOT,
    compute_max_difference,
    make_raw_frame,
    render_demo_pair,
    run_cli_in_process,
)

TYPESTORE = get_typestore(Stores.ROS2_HUMBLE)
START_NS = 1700000000_123456789
TIMESTAMPS_NS = [START_NS + index * 100_000_001 for index in range(5)]
COLOR_PATCHES = np.array(
    [[(30, 200, 40), (200, 50, 30)], [(20, 30, 210), (128, 128, 128)]], np.uint8
)
COLOR_CHART = COLOR_PATCHES.repeat(64, axis=0).repeat(80, axis=1)


def make_image_message(encoding, values, timestamp_ns, frame_id="", width=160):
    """Return an Image message of `values`, or a CompressedImage if `encoding` is "png"."""
    types = TYPESTORE.types
    timestamp = types["builtin_interfaces/msg/Time"](*divmod(timestamp_ns, 10**9))
    header = types["std_msgs/msg/Header"](timestamp, frame_id)
    data = np.frombuffer(values.tobytes(), "u1")
    if encoding == "png":
        return types["sensor_msgs/msg/CompressedImage"](header, encoding, data)
    height = len(values)
    is_big_endian = values.dtype.byteorder == ">"
    row_bytes = data.size // height
    return types["sensor_msgs/msg/Image"](
        header, height, width, encoding, is_big_endian, row_bytes, data
    )


def write_bag(path, messages_by_topic):
    """Write a ROS 2 bag to `path`, and return the source spec of each topic."""
    with Writer(path, version=9) as writer:
        for topic, messages in messages_by_topic.items():
            message_type = messages[0].__msgtype__
            connection = writer.add_connection(topic, message_type, typestore=TYPESTORE)
            for index, message in enumerate(messages):
                writer.write(connection, index, TYPESTORE.serialize_cdr(message, message_type))
    return [f"{path}#{topic}" for topic in messages_by_topic]


def read_first_frame(tmp_path, thermal, visible):
    """Stream a bag of one pair. `thermal` and `visible` are each (encoding, values)."""
    messages_by_topic = {
        "/ir": [make_image_message(*thermal, START_NS)],
        "/rgb": [make_image_message(*visible, START_NS)],
    }
    (frame,) = Stream(*write_bag(tmp_path / "bag", messages_by_topic))
    return frame


def make_bayer_mosaic(pattern):
    planes = [COLOR_CHART[..., "bgr".index(channel)] for channel in pattern]
    rows, columns = np.indices(COLOR_CHART.shape[:2]) % 2
    return np.choose(2 * rows + columns, planes)


def make_packed_yuv422(byte_order):
    """Pack `COLOR_CHART` in `byte_order`, where "y" is the even luma sample and "Y" the odd."""
    i420 = cv2.cvtColor(COLOR_CHART, cv2.COLOR_BGR2YUV_I420).ravel()
    y_plane, u_plane, v_plane = np.split(i420, [20480, 25600])
    luma_pairs = y_plane.reshape(128, 80, 2)
    components = {
        "y": luma_pairs[..., 0],
        "Y": luma_pairs[..., 1],
        "u": u_plane.reshape(64, 80).repeat(2, 0),
        "v": v_plane.reshape(64, 80).repeat(2, 0),
    }
    return np.dstack([components[name] for name in byte_order])


WHITE_PLANE = np.full(COLOR_CHART.shape[:2], 255, np.uint8)
IMAGE_BY_ENCODING = {
    "bgr8": COLOR_CHART,
    "8UC3": COLOR_CHART,
    "rgb8": COLOR_CHART[..., ::-1],
    "bgra8": np.dstack([COLOR_CHART, WHITE_PLANE]),
    "rgba8": np.dstack([COLOR_CHART[..., ::-1], WHITE_PLANE]),
    "yuv422": make_packed_yuv422("uyvY"),
    "yuv422_yuy2": make_packed_yuv422("yuYv"),
    "png": cv2.imencode(".png", COLOR_CHART)[1],
    "bayer_grbg16": make_bayer_mosaic("grbg") * np.uint16(257),
} | {
    f"bayer_{pattern}8": make_bayer_mosaic(pattern) for pattern in ("rggb", "bggr", "gbrg", "grbg")
}


@pytest.mark.parametrize("encoding", IMAGE_BY_ENCODING)
def test_decodes_color_encoding_to_bgr(tmp_path, encoding):
    visible = encoding, IMAGE_BY_ENCODING[encoding]
    frame = read_first_frame(tmp_path, ("mono8", WHITE_PLANE), visible)
    assert compute_max_difference(frame.bgr[32::64, 40::80], COLOR_PATCHES) <= 2


@pytest.mark.parametrize(
    ("encoding", "dtype"), [("mono16", ">u2"), ("16UC1", "<u2"), ("32FC1", "<f4")]
)
def test_decodes_raw_encoding_with_padded_rows(tmp_path, encoding, dtype):
    padded = np.pad(make_raw_frame(), ((0, 0), (0, 3))).astype(dtype)
    frame = read_first_frame(tmp_path, (encoding, padded), ("bgr8", COLOR_CHART))
    assert np.array_equal(frame.thermal.raw, make_raw_frame())


@pytest.mark.parametrize(
    ("encoding", "expected_message"), [("nv24", "Use mono8"), ("bgra8", "bytes are not")]
)
def test_rejects_unsupported_or_mismatched_encoding(tmp_path, encoding, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_first_frame(tmp_path, ("mono8", WHITE_PLANE), (encoding, COLOR_CHART))


def test_matches_topic_with_or_without_leading_slash(tmp_path):
    messages = [make_image_message("mono8", WHITE_PLANE, timestamp) for timestamp in TIMESTAMPS_NS]
    bag_path = tmp_path / "bag"
    write_bag(bag_path, {"cam/ir": messages, "/cam/rgb": messages})
    for prefix in ("", "/"):
        frames = Stream(f"{bag_path}#{prefix}cam/ir", f"{bag_path}#{prefix}cam/rgb")
        assert [round(frame.time, 6) for frame in frames] == [0, 0.1, 0.2, 0.3, 0.4]
    with pytest.raises(InputError, match="topics: /cam/rgb, cam/ir"):
        Stream(f"{bag_path}#typo", f"{bag_path}#cam/rgb")


def test_outputs_preserve_timestamps_and_frame_id_of_input_bag(tmp_path):
    thermal_messages = [
        make_image_message("mono16", make_raw_frame(index), START_NS + index * 33_000_000, "lwir")
        for index in range(14)
    ]
    visible_messages = [
        make_image_message("bgr8", render_demo_pair(index)[1], timestamp_ns, "café")
        for index, timestamp_ns in enumerate(TIMESTAMPS_NS)
    ]
    thermal_spec, visible_spec = write_bag(
        tmp_path / "in", {"/ir": thermal_messages, "/rgb": visible_messages}
    )
    output_path = tmp_path / "out.mcap"
    input_options = "--cam0", thermal_spec, "--cam1", visible_spec, "--follow", "visible"
    run_cli_in_process("stream", *input_options, "--out", output_path, "--out", f"{tmp_path}/png/")
    expected = [frame.fused for frame in Stream(thermal_spec, visible_spec, follow="visible")]

    # Without a typestore, the reader uses the message definitions that the file contains.
    with AnyReader([output_path]) as reader:
        headers = [
            reader.deserialize(data, connection.msgtype).header
            for connection, _, data in reader.messages()
        ]
    assert [header.stamp.sec * 10**9 + header.stamp.nanosec for header in headers] == TIMESTAMPS_NS
    assert {header.frame_id for header in headers} == {"café"}
    with output_path.open("rb") as file:
        log_times_ns = [message.log_time for *_, message in make_reader(file).iter_messages()]
    assert log_times_ns == TIMESTAMPS_NS
    replayed_frames = Stream(thermal_spec, f"{output_path}#/fused", follow="visible")
    assert np.array_equal([frame.bgr for frame in replayed_frames], expected)

    rows = list(csv.DictReader((tmp_path / "png/frames.csv").read_text().splitlines()))
    assert [int(row["stamp_ns"]) for row in rows] == TIMESTAMPS_NS
    assert (rows[1]["file"], rows[1]["aligned"]) == ("000001.png", "1")
    assert int(rows[1]["ir_stamp_ns"]) == START_NS + 99_000_000


def test_example_node_publishes_fused_frame_with_mock_ros(tmp_path, monkeypatch):
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text(
        "[alignment]\nrgb_from_ir = [[1, 0, 9], [0, 1, 4], [0, 0, 1]]\n"
        "ir_size_wh = [160, 120]\nrgb_size_wh = [160, 128]"
    )
    ros = MagicMock()
    for module_name in ("rclpy", "rclpy.qos", "message_filters", "cv_bridge", "sensor_msgs.msg"):
        monkeypatch.setitem(sys.modules, module_name, ros)
    node = ros.create_node()
    node.declare_parameter().value = str(rig_path)
    bridge = ros.CvBridge()
    bridge.imgmsg_to_cv2 = lambda message, *_: message.pixels
    bridge.cv2_to_imgmsg = lambda pixels, _: SimpleNamespace(pixels=pixels)
    runpy.run_path(REPO_ROOT / "examples/ros2_node.py")
    (callback,) = ros.ApproximateTimeSynchronizer().registerCallback.call_args.args

    header = make_image_message("bgr8", COLOR_CHART, START_NS, "camera").header
    callback(
        SimpleNamespace(pixels=make_raw_frame(), header=header),
        SimpleNamespace(pixels=COLOR_CHART, header=header),
    )
    # A plain queue depth selects reliable QoS.
    assert isinstance(node.create_publisher.call_args.args[2], int)
    (published_message,) = node.create_publisher().publish.call_args.args
    assert published_message.header is header
    expected = Pipeline(rig_path).push(make_raw_frame(), COLOR_CHART).fused
    assert np.array_equal(published_message.pixels, expected)
