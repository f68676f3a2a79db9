"""Quicker twins of torch's own: the same numbers, and torch's can take the place of any of them."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a large float32 layer on a CPU, torch's default takes twice as long on Zen 5, and a third more on Zen 3."""
    large = weight.numel() >= 2**18 and x.dim() == 2 and len(x) > 1
    if not (large and x.is_cpu) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(x, weight, bias)
    if ONEDNN:
        return nn.functional.linear(x.to_mkldnn(), weight, bias).to_dense()
    product = (weight @ x.T).T.contiguous()  # this way round, the library repacks the batch and not the weights
    return product if bias is None else product + bias


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def clip_grad_norm_(weights: Iterable[Tensor], max_norm: float) -> Tensor:
    """On a CPU it scales only when it has to, which saves a pass over the gradients."""
    weights = list(weights)
    grads = [grad for weight in weights if (grad := weight.grad) is not None]
    if not grads[0].is_cpu:
        return nn.utils.clip_grad_norm_(weights, max_norm)
    flat = [grad if grad.dim() == 1 else grad.as_strided([grad.numel()], [1]) for grad in grads]  # whatever the layout
    norm = torch.stack([part.dot(part) for part in flat]).sum().sqrt()
    if norm.item() > max_norm:
        torch._foreach_mul_(grads, max_norm / norm.item())
    return norm


class Optimizer(torch.optim.Optimizer):
    """Without the decorators that hide torch's from its compiler, and take over a second to import that."""

    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad = None if set_to_none or weight.grad is None else weight.grad.zero_()


class Adam(Optimizer, torch.optim.Adam):
    """Calls the kernel of Adam(fused=True) directly: on a small network, the Python around it takes most of a step."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options, fused=True)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            moments = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
            states = [self.state[weight] for weight in weights]
            for weight, state in zip(weights, states, strict=True):
                if not state:
                    state["step"] = torch.zeros((), device=weight.device)
                    state.update({name: torch.zeros_like(weight) for name in moments})
            steps, means, squares, *largest = ([state[name] for state in states] for name in ("step", *moments))
            torch._foreach_add_(steps, 1)
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
            options["beta1"], options["beta2"] = group["betas"]
            kernel(weights, [w.grad for w in weights], means, squares, *largest or [[]], steps, **options)  # type: ignore[call-overload]
