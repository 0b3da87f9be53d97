"""A sink that writes sensor_msgs/Image messages to a ROS 2 bag in one MCAP file."""

from pathlib import Path
from typing import IO

from mcap.writer import CompressionType, Writer
from rosbags.typesys import Stores, get_typestore

from duskfuse.runtime.core.errors import DuskfuseError, summarize_error
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.sinks.base import Sink

FUSED_TOPIC = "/fused"
IMAGE_MESSAGE_TYPE = "sensor_msgs/msg/Image"


class BagSink(Sink[Frame]):
    """Writes `bgr8` images to `FUSED_TOPIC` in the file `path`, which the first write creates.

    `write` and `close` raise `DuskfuseError` on an I/O error.
    """

    requires_bgr = True

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path
        self._typestore = get_typestore(Stores.LATEST)
        self._file: IO[bytes] | None = None
        self._frame_id = ""

    def write(self, frame: Frame) -> None:
        try:
            if not self._file:
                self._open_bag()
            stamp_ns = max(frame.stamp_ns, 0)
            message = self._serialize_frame(frame, stamp_ns)
            self._writer.add_message(self._channel_id, stamp_ns, message, stamp_ns)
        except OSError as error:
            raise self._translate_error(error) from None

    def _open_bag(self) -> None:
        self._file = self._path.open("wb")
        self._writer = Writer(self._file, compression=CompressionType.NONE, enable_crcs=False)
        self._writer.start(profile="ros2", library="duskfuse")
        definition, _ = self._typestore.generate_msgdef(IMAGE_MESSAGE_TYPE, ros_version=2)
        schema_id = self._writer.register_schema(IMAGE_MESSAGE_TYPE, "ros2msg", definition.encode())
        self._channel_id = self._writer.register_channel(
            FUSED_TOPIC, "cdr", schema_id, {"offered_qos_profiles": ""}
        )

    def _serialize_frame(self, frame: Frame, stamp_ns: int) -> bytes:
        # The output is in the visible camera's coordinate frame, or else in the thermal camera's.
        if camera_frame := frame.visible or frame.thermal:
            self._frame_id = camera_frame.frame_id
        message_types = self._typestore.types
        height, width, _ = frame.fused.shape
        timestamp = message_types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, 10**9))
        header = message_types["std_msgs/msg/Header"](timestamp, self._frame_id)
        message = message_types[IMAGE_MESSAGE_TYPE](
            header, height, width, "bgr8", 0, 3 * width, frame.fused.reshape(-1)
        )
        return self._typestore.serialize_cdr(message, IMAGE_MESSAGE_TYPE).tobytes()

    def close(self) -> None:
        if file := self._file:
            self._file = None
            try:
                with file:
                    self._writer.finish()
            except OSError as error:
                raise self._translate_error(error) from None

    def _translate_error(self, error: OSError) -> DuskfuseError:
        return DuskfuseError(
            f"Cannot write {self._path}: {summarize_error(error)}. Free disk space; "
            "`mcap recover` restores the messages written so far."
        )
