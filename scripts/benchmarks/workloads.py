"""The training jobs that are checkpointed."""

import torch
from torch import nn


class Workload:
    """A model under AdamW, after `steps` steps so that the optimizer has its state."""

    def __init__(self, name: str, steps: int = 1) -> None:
        torch.manual_seed(0)
        self.model, self._inputs = WORKLOADS[name]()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=name == "gpt2")
        self.state = {"model": self.model, "optimizer": self.optimizer}
        for _ in range(steps):
            self.backward()
            self.optimizer.step()

    def backward(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)
        output = self.model(self._inputs)
        getattr(output, "logits", output).square().mean().backward()

    def change(self) -> None:
        """Change every tensor without a step's cost. waypost would not write an unchanged one again."""
        torch._foreach_add_(list(self.tensors().values()), 1e-6)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor once, flat and detached: the cheapest form in which a peer can be given the state."""
        tensors = {}
        for name, parameter in self.model.named_parameters():
            tensors[f"model.{name}"] = parameter.detach()
            for slot, tensor in self.optimizer.state.get(parameter, {}).items():
                tensors[f"optimizer.{name}.{slot}"] = tensor
        return tensors

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())


def _gpt2() -> tuple[nn.Module, torch.Tensor]:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(use_cache=False)), torch.randint(50257, (1, 128))


class _Residual(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input + 0.01 * super().forward(input)


def _small() -> tuple[nn.Module, torch.Tensor]:
    """1,250 weights, each with three slots."""
    return nn.Sequential(*(_Residual(64, 64, bias=False) for _ in range(1250))), torch.randn(256, 64)


WORKLOADS = {"gpt2": _gpt2, "small": _small}
