"""One image topic of a ROS bag, specified as PATH#TOPIC."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.highlevel import AnyReader, AnyReaderError
from rosbags.rosbag2 import ReaderError
from rosbags.typesys import Stores, get_typestore

from duskfuse.runtime.cameras.formats.ros import decode_message
from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.frames import CapturedFrame
from duskfuse.runtime.core.lazy_image import LazyImage

IMAGE_MESSAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
FPS_SAMPLE_FRAME_COUNT = 30


class BagTopicSource(Source):
    """The images of `topic` in the bag at `path`. A leading slash in `topic` is optional.

    Raises:
        InputError: The bag is unreadable, or `topic` has no images or no increasing timestamps.
    """

    def __init__(self, path: Path, topic: str) -> None:
        self.name = f"{path}#{topic}"
        self.files = (path,)
        self._topic = topic.lstrip("/")
        with self._open_bag() as (reader, connections):
            self.frame_count = sum(connection.msgcount for connection in connections)
            first_messages = islice(_iter_messages(reader, connections), FPS_SAMPLE_FRAME_COUNT)
            timestamps_ns = [timestamp_ns for timestamp_ns, _ in first_messages]
            # All image topics share one origin on their own clock, which may be simulated time.
            self._origin_ns, _ = next(_iter_messages(reader, _find_image_connections(reader)))
        if len(timestamps_ns) > 1:
            if timestamps_ns[-1] <= timestamps_ns[0]:
                raise InputError(
                    f"The timestamps of {self.name} do not increase over its first "
                    f"{len(timestamps_ns)} images. Record the topic with header.stamp set."
                )
            intervals_ns = [interval for interval in np.diff(timestamps_ns) if interval > 0]
            self.fps = 1e9 / float(np.median(intervals_ns))

    @contextmanager
    def _open_bag(self) -> Iterator[tuple[AnyReader, list[Any]]]:
        """Yield a reader of the bag and the connections of this source's topic."""
        try:
            with AnyReader(self.files, default_typestore=get_typestore(Stores.LATEST)) as reader:
                image_connections = _find_image_connections(reader)
                topic_connections = [
                    connection
                    for connection in image_connections
                    if connection.topic.lstrip("/") == self._topic
                ]
                if not topic_connections:
                    topics = sorted({connection.topic for connection in image_connections})
                    raise InputError(
                        f"{self.name} contains no images. "
                        f"Available image topics: {', '.join(topics) or 'none'}."
                    )
                yield reader, topic_connections
        except (AnyReaderError, ReaderError, FileNotFoundError) as error:
            raise InputError(
                f"Cannot read {self.files[0]} as a bag: {summarize_error(error)}. "
                "Try reindexing the bag."
            ) from None

    def iter_captures(self) -> Generator[CapturedFrame, None, None]:
        with self._open_bag() as (reader, connections):
            for timestamp_ns, message in _iter_messages(reader, connections):
                image = LazyImage(partial(decode_message, message, self.name))
                seconds = (timestamp_ns - self._origin_ns) / 1e9
                yield CapturedFrame(image, seconds, timestamp_ns, frame_id=message.header.frame_id)


def _iter_messages(reader: AnyReader, connections: list[Any]) -> Iterator[tuple[int, Any]]:
    """Yield the timestamp in nanoseconds and the content of each message on `connections`.

    Some drivers leave every `header.stamp` at zero. The bag's recording time is used for those.
    """
    has_stamps_by_id = {
        connection.id: _has_header_stamps(reader, connection) for connection in connections
    }
    for connection, recorded_ns, data in reader.messages(connections):
        message: Any = reader.deserialize(data, connection.msgtype)
        header_ns = message.header.stamp.sec * 10**9 + message.header.stamp.nanosec
        yield header_ns if has_stamps_by_id[connection.id] else recorded_ns, message


def _has_header_stamps(reader: AnyReader, connection: Any) -> bool:
    # Two messages are checked, because the first timestamp of a simulation may really be zero.
    messages: list[Any] = [
        reader.deserialize(data, connection.msgtype)
        for *_, data in islice(reader.messages([connection]), 2)
    ]
    return any(message.header.stamp.sec or message.header.stamp.nanosec for message in messages)


def _find_image_connections(reader: AnyReader) -> list[Any]:
    return [
        connection
        for connection in reader.connections
        if connection.msgtype in IMAGE_MESSAGE_TYPES and connection.msgcount
    ]
