"""The built-in model architectures."""

from duskfuse.training.models.base import FusionModel
from duskfuse.training.models.densexmer import DenseXmer
from duskfuse.training.models.live import LiveModel
from duskfuse.training.models.live_1 import LiveModelV1
from duskfuse.training.models.live_2 import LiveModelV2
from duskfuse.training.models.mfra import Mfra
from duskfuse.training.models.parallax import ParallaxModel

# The revisions of each architecture, oldest first.
ARCHITECTURES: dict[str, list[type[FusionModel]]] = {
    "live": [LiveModelV1, LiveModelV2, LiveModel],
    "mfra": [Mfra],
    "densexmer": [DenseXmer],
    "parallax": [ParallaxModel],
}
