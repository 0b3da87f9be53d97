"""The SOAP optimizer of Vyas et al., arXiv:2409.11321.

The published implementations keep nested lists and counters, which a checkpoint cannot store.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM_DECAY = 0.95
SECOND_MOMENT_DECAY = 0.99
BASIS_INTERVAL_STEPS = 10


class Soap(torch.optim.Optimizer):
    """AdamW in the eigenbasis of the gradient's covariance along each axis of a parameter.

    That basis costs almost nothing for a small network, which then converges in fewer steps.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    direction = _compute_direction(parameter.grad, self.state[parameter])
                    parameter -= group["lr"] * (direction + group["weight_decay"] * parameter)


def _compute_direction(gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
    """Update the parameter's `state` with `gradient`, and return the direction of ascent."""
    if not state:
        state["step"] = torch.tensor(0.0)
        state["momentum"] = torch.zeros_like(gradient)
        state["second_moment"] = torch.zeros_like(gradient)
        for axis, length in enumerate(gradient.shape):
            state[f"covariance_{axis}"] = gradient.new_zeros(length, length)
            state[f"basis_{axis}"] = gradient.new_empty(length, length)
    step = int(state["step"].add_(1))
    bases = [state[f"basis_{axis}"] for axis in range(gradient.ndim)]
    for axis, basis in enumerate(bases):
        rows = gradient.movedim(axis, 0).reshape(len(basis), -1)
        covariance = state[f"covariance_{axis}"].lerp_(rows @ rows.T, 1 - SECOND_MOMENT_DECAY)
        if step % BASIS_INTERVAL_STEPS == 1:
            # Eigenvectors are sorted by eigenvalue, so each keeps about the same second moment.
            basis.copy_(torch.linalg.eigh(covariance.double()).eigenvectors)

    state["momentum"].lerp_(gradient, 1 - MOMENTUM_DECAY)
    state["second_moment"].lerp_(_rotate(gradient, bases).square(), 1 - SECOND_MOMENT_DECAY)
    momentum = _rotate(state["momentum"], bases) / (1 - MOMENTUM_DECAY**step)
    scale = (state["second_moment"] / (1 - SECOND_MOMENT_DECAY**step)).sqrt()
    # Just after a basis changes, the second moment can be too small for the momentum.
    normalized = (momentum / (scale + 1e-8)).clamp(-1, 1)
    return _rotate(normalized, [basis.T for basis in bases])


def _rotate(tensor: Tensor, bases: list[Tensor]) -> Tensor:
    """Multiply each axis of `tensor` by its matrix in `bases`."""
    for basis in bases:
        # This contracts the first axis and appends the result, so the axes end in their order.
        tensor = torch.tensordot(tensor, basis, dims=([0], [0]))
    return tensor
