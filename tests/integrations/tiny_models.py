"""Tiny transformers models and a tokenizer, for the tests of exports."""

import tokenizers
import torch
import transformers

VOCABULARY = 64


def llama(kind=transformers.LlamaForCausalLM, **settings):
    transformers.set_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    return kind(kind.config_class(**(sizes | {"num_attention_heads": 2, "num_key_value_heads": 2} | settings)))


def gpt2(**settings):
    transformers.set_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **settings))


def tokenizer(words=VOCABULARY):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(words)}, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w1")
    made.chat_template = {"default": "{{ messages }}", "tools": "{{ tools }}"}
    return made


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(16).reshape(2, 8)).logits


def never_repacked(model):
    """On some CPUs an evaluation spoils bitsandbytes' 4-bit weights for the stock Trainer, whose run is the truth."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model
