"""Renders docs/demo.png from the demo rig."""

from itertools import islice
from pathlib import Path

import numpy as np

from duskfuse import Stream
from duskfuse.runtime.core.image_files import write_image
from duskfuse.runtime.core.image_ops import resize_image, to_bgr
from duskfuse.runtime.pipeline.overlays import draw_banner

frame = next(islice(Stream(rig="demo"), 215, None))
panels = {"INFRARED": to_bgr(frame.ir), "VISIBLE": frame.bgr, "FUSED": frame.fused}
panels = {title: resize_image(image[60:440], (480, 285)) for title, image in panels.items()}
for title, image in panels.items():
    draw_banner(image, title, (30, 30, 30))
write_image(Path(__file__).parents[1] / "docs/demo.png", np.hstack(list(panels.values())))
