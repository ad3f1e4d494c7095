about: Megatron-core's GPT with experts on one rank, to and from Hugging Face's Mixtral with its experts fused
include: megatron-experts

parameters:
  expert_ffn: [moe_ffn_hidden_size, ffn_hidden_size, intermediate_size]
  ffn: {default: expert_ffn}
  dense_layers: {fixed: true, default: "[]"}
  rope_base:
    from: [rotary_base, rope_parameters.rope_theta, rope_theta]
    default: 1000000 if is_hf else null
    about: the base of the rotary frequencies
  epsilon:
    from: [norm_epsilon, layernorm_epsilon, rms_norm_eps]
    default: 1e-5 if is_hf else null
    about: the norms' epsilon

require:
  - that: not is_hf or model_type == 'mixtral'
    otherwise: the model_type is not mixtral, and the same names may hide other arithmetic
  - that: not pre_softmax and score_function == 'softmax' and router_scale == 1 and not known(chosen_groups)
    otherwise: >-
      Mixtral weighs the best experts by their softmax alone, and this router does not (moe_router_pre_softmax,
      moe_router_score_function, moe_router_topk_scaling_factor, moe_router_group_topk)
  - that: dense_layers == [] and not known(shared_ffn)
    otherwise: Mixtral has no dense layers and no shared experts

config:
  stored:
    moe_shared_expert_intermediate_size: null
  whole:
    model_type: mixtral
    architectures: [MixtralForCausalLM]
    num_local_experts: =experts
