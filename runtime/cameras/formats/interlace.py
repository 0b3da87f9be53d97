"""Deinterlacing with FFmpeg's `bwdif` filter, which adds one frame of latency."""

from fractions import Fraction

import av
import av.filter


class Deinterlacer:
    """Deinterlaces one stream. Frames bypass the filter until the first interlaced frame."""

    def __init__(self) -> None:
        self._graph: av.filter.Graph | None = None
        self._graph_format: object = None

    def __call__(self, frames: list[av.VideoFrame]) -> list[av.VideoFrame]:
        """Feed `frames` to the filter, and return the progressive frames that are ready."""
        output_frames = []
        for frame in frames:
            if self._graph and self._graph_format != _get_frame_format(frame):
                output_frames += self.flush()
            if frame.interlaced_frame and not self._graph:
                self._build_graph(frame)
            output_frames += self._filter_frame(frame) if self._graph else [frame]
        return output_frames

    def flush(self) -> list[av.VideoFrame]:
        """Return the buffered frames, and discard the filter graph."""
        buffered_frames = self._filter_frame(None) if self._graph else []
        self._graph = None
        return buffered_frames

    def _build_graph(self, frame: av.VideoFrame) -> None:
        graph = av.filter.Graph()
        time_base = frame.time_base or Fraction(1, 90000)
        source = graph.add_buffer(
            width=frame.width, height=frame.height, format=frame.format, time_base=time_base
        )
        # `bwdif` halves the time base, and `settb` restores it.
        filters = (
            graph.add("bwdif", "mode=send_frame:deint=interlaced"),
            graph.add("settb", f"{time_base.numerator}/{time_base.denominator}"),
        )
        graph.link_nodes(source, *filters, graph.add("buffersink")).configure()
        self._graph = graph
        self._graph_format = _get_frame_format(frame)

    def _filter_frame(self, frame: av.VideoFrame | None) -> list[av.VideoFrame]:
        assert self._graph
        self._graph.vpush(frame)
        frames = []
        while True:
            try:
                frames.append(self._graph.vpull())
            except (av.BlockingIOError, av.EOFError):
                return frames


def _get_frame_format(frame: av.VideoFrame) -> object:
    return frame.width, frame.height, frame.format.name
