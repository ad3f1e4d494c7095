"""Stand-ins on CPU for Transformer Engine's modules, which need a GPU.

megatron-core's own layer specs for Transformer Engine then decide which norms lie inside a linear layer, which
projections are whole on every rank, and what the torch_dist keys are. The names within a module are copied here.
"""

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import nn
from torch.nn import functional


class ExtraState:
    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        assert state is None


class Norm(ExtraState, nn.RMSNorm):
    def __init__(self, config, hidden_size, eps=1e-5):
        super().__init__(hidden_size, eps)


class Attention(ExtraState, DotProductAttention):
    pass


class NormAndLinear(ColumnParallelLinear):
    def __init__(self, input_size, *args, **options):
        super().__init__(input_size, *args, **options)
        self.layer_norm_weight = nn.Parameter(torch.ones(input_size))

    def forward(self, hidden):
        shape, epsilon = self.layer_norm_weight.shape, self.config.layernorm_epsilon
        return super().forward(functional.rms_norm(hidden, shape, self.layer_norm_weight, epsilon))


class DuplicatedLinear(ExtraState, nn.Linear):
    def __init__(self, input_size, output_size, *, parallel_mode, bias, **_):
        assert parallel_mode == "duplicated"
        super().__init__(input_size, output_size, bias)
        self.weight.is_duplicated = True

    def forward(self, hidden):
        return super().forward(hidden), None


class Provider(LocalSpecProvider):
    def linear(self):
        return DuplicatedLinear

    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return NormAndLinear

    def layer_norm(self, **_):
        return Norm

    def core_attention(self):
        return Attention


def install():
    gpt_layer_specs.TESpecProvider, gpt_layer_specs.TENorm = Provider, Norm
    multi_latent_attention.TELinear = DuplicatedLinear
