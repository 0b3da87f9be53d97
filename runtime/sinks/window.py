"""A sink that displays frames in a window. It uses Tk, because headless OpenCV has no GUI."""

import gc
import tkinter

import PIL.Image
import PIL.ImageTk

from duskfuse.runtime.core.errors import UnavailableError, summarize_error
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.core.image_ops import get_size_wh, letterbox_image
from duskfuse.runtime.sinks.base import Sink, SinkClosedError


class WindowSink(Sink[Frame]):
    """Displays frames in a resizable window, which the first write opens.

    `write` raises `UnavailableError` if Tk cannot open a window, and `SinkClosedError` once the
    user has closed the window or pressed `q` or Escape.
    """

    name = "window"
    is_realtime = True
    requires_bgr = True

    def __init__(self) -> None:
        self._label: tkinter.Label | None = None
        self._photo_image: PIL.ImageTk.PhotoImage | None = None
        self._is_close_requested = False

    def _open_window(self, frame: Frame) -> tkinter.Label:
        try:
            root = tkinter.Tk()
        except tkinter.TclError as error:
            raise UnavailableError(
                f"Cannot open a window: {summarize_error(error)}. Choose another --out."
            ) from None
        root.title("duskfuse")
        root.geometry("{}x{}".format(*get_size_wh(frame.fused)))
        root.protocol("WM_DELETE_WINDOW", self._request_close)
        for key in ("q", "<Escape>"):
            root.bind(key, self._request_close)
        label = tkinter.Label(root, borderwidth=0, background="black")
        label.pack(fill="both", expand=True)
        root.update()
        return label

    def _request_close(self, _event: object = None) -> None:
        self._is_close_requested = True

    def write(self, frame: Frame) -> None:
        label = self._label = self._label or self._open_window(frame)
        size = label.winfo_width(), label.winfo_height()
        bgr = letterbox_image(frame.fused, size)
        image = PIL.Image.frombytes("RGB", size, bgr.data, "raw", "BGR")
        photo_image = PIL.ImageTk.PhotoImage(image, master=label)
        label.configure(image=photo_image)
        self._photo_image = photo_image  # Tk holds no Python reference to the image.
        label.update()
        if self._is_close_requested:
            raise SinkClosedError

    def close(self) -> None:
        self._photo_image = None
        if self._label:
            self._label.winfo_toplevel().destroy()
        self._label = None
        gc.collect()  # Tcl aborts the process if another thread frees its interpreter.
