from torch import nn, optim


def build(model: nn.Module, lr: float, weight_decay: float) -> optim.Optimizer:
    """AdamW, without weight decay on biases and norms."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0},
    ]
    return optim.AdamW(groups, lr)


def one_cycle(optimizer: optim.Optimizer, steps: int) -> optim.lr_scheduler.LRScheduler:
    peaks = [group["lr"] for group in optimizer.param_groups]
    return optim.lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=steps)
