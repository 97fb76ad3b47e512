"""torch's SGD, without the Python around its fused kernel.

In each step torch sorts the parameters and checks their state again. That is a sixth of a small network's step, and
a GPU would wait for it. The arithmetic and the state are torch's own.
"""

import inspect

import torch


class FusedSGD(torch.optim.SGD):
    """`torch.optim.SGD(fused=True)` for parameters of one device and dtype, whose momentum buffers exist."""

    # torch hides these from its compiler, which it imports for that. The import takes seconds.
    add_param_group = inspect.unwrap(torch.optim.SGD.add_param_group)
    state_dict = inspect.unwrap(torch.optim.SGD.state_dict)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if not parameters:
                continue
            torch._fused_sgd_(
                parameters,
                [p.grad for p in parameters],
                [self.state[p]["momentum_buffer"] for p in parameters] if group["momentum"] else [],
                weight_decay=group["weight_decay"],
                momentum=group["momentum"],
                lr=group["lr"],
                dampening=group["dampening"],
                nesterov=group["nesterov"],
                maximize=group["maximize"],
                is_first_step=False,
            )

    step.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it, for hooks that nobody registers

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
