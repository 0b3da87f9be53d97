"""The training objective: the weighted sum of a model's loss terms."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.fusion.fuser import Fuser
from duskfuse.training.config import TrainingConfig
from duskfuse.training.models.base import Batch, FusionModel


class TrainingObjective(nn.Module):
    """The loss of `model` under `config`, as a module that DistributedDataParallel can wrap.

    Raises:
        InputError: `config` sets only one of `teacher` and `loss.teacher`.
    """

    def __init__(self, model: FusionModel, config: TrainingConfig) -> None:
        super().__init__()
        self.model = model
        self.loss_weights = config.loss
        self.teacher = Fuser(config.teacher, precision="fp32") if config.teacher else None
        teacher_weight = config.loss.get("teacher")
        if bool(self.teacher) != bool(teacher_weight):
            raise InputError(
                "Distillation needs both a teacher and a positive loss.teacher; got "
                f"teacher={config.teacher} and loss.teacher={teacher_weight}. "
                "Try: distil --teacher mfra"
            )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted sum as `loss`, and each enabled term, unweighted and detached.

        Raises:
            InputError: The config names a loss term that the model does not have.
        """
        with torch.autocast(batch["thermal"].device.type, enabled=batch["thermal"].is_cuda):
            distillation_term = partial(self._compute_distillation_loss, batch)
            terms = self.model.build_loss_terms(batch) | {"teacher": distillation_term}
            if unknown_names := self.loss_weights.keys() - terms.keys():
                raise InputError(
                    f"Unknown loss {', '.join(unknown_names)}. Choose from {', '.join(terms)}."
                )
            values = {name: terms[name]() for name, weight in self.loss_weights.items() if weight}
        weighted_values = [self.loss_weights[name] * value for name, value in values.items()]
        loss = torch.stack(weighted_values).sum()
        return {"loss": loss} | {name: value.detach() for name, value in values.items()}

    def _compute_distillation_loss(self, batch: Batch) -> Tensor:
        assert self.teacher
        thermal, visible = batch["thermal"], batch["visible"]
        student_output = self.model(thermal, visible)
        teacher_output = _fuse_batch(self.teacher, thermal, visible)
        return F.l1_loss(student_output, teacher_output) / 255


def _fuse_batch(fuser: Fuser, thermal: Tensor, visible: Tensor) -> Tensor:
    arrays = (batch.permute(0, 2, 3, 1).byte().cpu().numpy() for batch in (thermal, visible))
    fused = np.stack(list(map(fuser.fuse, *arrays)))
    return torch.from_numpy(fused).permute(0, 3, 1, 2).to(visible)
