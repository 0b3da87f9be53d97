import torch

from duskfuse.training.loop import OPTIMIZERS


def fit_correlated_inputs(optimizer_name):
    """Return the final loss of a linear regression whose inputs are strongly correlated."""
    torch.manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(12, 12)).Q
    inputs = torch.randn(256, 12) * torch.logspace(0, -2, 12) @ rotation
    expected = inputs @ torch.randn(12, 5)
    layer = torch.nn.Linear(12, 5)
    optimizer = OPTIMIZERS[optimizer_name](layer.parameters(), lr=0.05, weight_decay=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
    for _ in range(300):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(layer(inputs), expected)
        loss.backward()
        optimizer.step()
        schedule.step()
    return loss.item()


def test_soap_converges_faster_than_adamw_on_correlated_inputs():
    assert fit_correlated_inputs("soap") < fit_correlated_inputs("adamw") / 100
