"""The process entry point of every command: logging, signal handling and one-line errors."""

import logging
import os
import signal
import sys
import threading
from typing import Any, NoReturn

import click
from tqdm import tqdm

from duskfuse.runtime.core.errors import DuskfuseError, summarize_error
from duskfuse.runtime.core.urls import redact_credentials


def run_entry_point(command: click.Command) -> NoReturn:
    """Configure logging and signals, run `command` with `sys.argv`, and exit the process."""
    # OpenCV would otherwise log every attempt to reopen a camera.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("duskfuse").setLevel(logging.INFO)
    # The SIGINT handler is set explicitly, because a background job starts with SIGINT ignored.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup sets SIG_IGN.
        signal.signal(signal.SIGHUP, _handle_hangup)
    # tqdm's default lock starts a resource tracker process, which warns after `os._exit`.
    tqdm.set_lock(threading.RLock())
    sys.unraisablehook = _resend_ignored_interrupt
    exit_code = invoke_command(command, sys.argv[1:])
    if threading.active_count() > 1:
        # All outputs are closed. A thread in a blocked read or in an alignment search would delay
        # interpreter shutdown, or abort it from inside a C++ library.
        sys.stdout.flush()
        os._exit(exit_code)
    sys.exit(exit_code)


def _handle_hangup(_signal_number: int, _frame: object) -> NoReturn:
    # A closing terminal can send SIGHUP twice, and the second must not abort the shutdown.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise KeyboardInterrupt


def _resend_ignored_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Send SIGINT again if a `KeyboardInterrupt` was raised in a finalizer.

    Python ignores exceptions in finalizers, and any garbage collection can run a finalizer.
    """
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    else:
        sys.__unraisablehook__(unraisable)


def invoke_command(command: click.Command, arguments: list[str]) -> int:
    """Run `command` with `arguments`, and print any error that a user can cause as one line.

    Returns:
        The exit code: the command's own (normally 0), 1 after an error, 2 after a usage error, or
        130 after an interrupt.
    """
    exit_code = 1
    try:
        settings: dict[str, Any] = {"show_default": True, "help_option_names": ["-h", "--help"]}
        return command.main(arguments, standalone_mode=False, **settings) or 0
    except click.Abort as abort:
        # Click also raises `Abort` for any `EOFError`, which it interprets as Ctrl-D.
        if not isinstance(abort.__cause__, EOFError):
            return 130
        message = f"A file is truncated: {summarize_error(abort.__cause__)}. Copy it again."
    except click.ClickException as error:
        exit_code = 2
        message = f"{error.format_message()} See --help."
    except DuskfuseError as error:
        message = str(error)
    except OSError as error:
        cause = ": ".join(filter(None, (str(error.filename or ""), summarize_error(error))))
        message = f"{cause}. Check the path, its permissions and the free disk space."
    except MemoryError:
        message = "Out of memory. Use smaller frames or a smaller model."
    click.echo(f"error: {redact_credentials(message)}", err=True)
    return exit_code
