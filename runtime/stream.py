"""The entry point of `python -m runtime.stream`, which is equivalent to `duskfuse stream`."""

from duskfuse.runtime.commands.entry_point import run_entry_point
from duskfuse.runtime.commands.stream import stream_command

if __name__ == "__main__":
    run_entry_point(stream_command)
