"""A GStreamer pipeline in a subprocess. Jetson's hardware codecs are reachable only this way."""

import contextlib
import fcntl
import os
import subprocess


class GstSubprocess:
    """Runs `fdsrc ! elements ! fdsink` in `gst-launch-1.0`.

    Args:
        elements: The pipeline description between the source and the sink.
        block_size_bytes: The read size of `fdsrc`.

    Attributes:
        output: The pipe from which the pipeline's output is read.
    """

    def __init__(self, elements: str, block_size_bytes: int = 1 << 16) -> None:
        # The output needs its own pipe, because NVIDIA's elements print banners to stdout.
        read_fd, write_fd = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(read_fd, fcntl.F_SETPIPE_SZ, 1 << 20)
        self.output = os.fdopen(read_fd, "rb")
        pipeline = (
            f"fdsrc blocksize={block_size_bytes} ! {elements} ! fdsink fd={write_fd} sync=false"
        )
        try:
            self._process = subprocess.Popen(
                ["gst-launch-1.0", "-q", *pipeline.split()],
                pass_fds=[write_fd],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        finally:
            os.close(write_fd)

    def write(self, data: bytes) -> None:
        """Write `data` to the pipeline's input. Raise `OSError` if the process has exited."""
        assert self._process.stdin
        self._process.stdin.write(data)
        self._process.stdin.flush()

    def close_input(self) -> None:
        """Signal the end of the stream. The process exits after it has flushed its output."""
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def kill(self) -> None:
        """Kill the process and wait for it to exit."""
        self._process.kill()
        self._process.wait()
        self.close_input()
