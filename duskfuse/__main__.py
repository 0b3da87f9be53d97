"""The entry point of `python -m duskfuse`."""

from duskfuse.cli import main

main()
