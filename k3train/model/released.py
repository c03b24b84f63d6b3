"""Moonshot's released format: its config.json, and its names for our tensors."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from k3train.config.model import ModelConfig
from k3train.errors import require
from k3train.model import mxfp4, released_vision
from k3train.model.stack import K3
from k3train.ops.kda import GATE_FLOOR, TAPS

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
LANGUAGE = "language_model."  # before the language model's names, in a folder that has a tower

SETTINGS = {
    "vocab": "vocab_size",
    "hidden": "hidden_size",
    "layers": "num_hidden_layers",
    "block": "attn_res_block_size",
    "kda_heads": "linear_attn_config.num_heads",
    "kda_dim": "linear_attn_config.head_dim",
    "mla_heads": "num_attention_heads",
    "q_rank": "q_lora_rank",
    "kv_rank": "kv_lora_rank",
    "key_dim": "qk_nope_head_dim",
    "shared_key_dim": "qk_rope_head_dim",
    "value_dim": "v_head_dim",
    "dense_layers": "first_k_dense_replace",
    "dense_width": "intermediate_size",
    "latent": "routed_expert_hidden_size",
    "expert_width": "moe_intermediate_size",
    "experts": "num_experts",
    "top_k": "num_experts_per_token",
    "shared_experts": "num_shared_experts",
    "gate_cap": "activation_situ_beta",
    "up_cap": "activation_situ_linear_beta",
    "eps": "rms_norm_eps",
}

# Switches of the released code that select another function than K3's.
FIXED = {
    "hidden_act": "situ",
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "linear_attn_config.short_conv_kernel_size": TAPS,
    "linear_attn_config.gate_lower_bound": GATE_FLOOR,
    "linear_attn_config.use_full_rank_gate": True,
    "latent_moe_use_norm": True,
    "moe_router_activation_func": "sigmoid",
    "moe_renormalize": True,
    "moe_layer_freq": 1,
    "routed_scaling_factor": 1.0,
    "num_expert_group": 1,
    "tie_word_embeddings": False,
}

# Our name -> the released names of its equal parts, in order. The rest are laid out in `layout`.
MOE = "block_sparse_moe"
MODEL_NAMES = {
    "embedding": "model.embed_tokens.weight",
    "before_head.query": "model.output_attn_res_proj.weight",
    "before_head.key_gain": "model.output_attn_res_norm.weight",
    "before_head.gain": "model.norm.weight",
    "head": "lm_head.weight",
}
LAYER_NAMES = {
    "before_mixer.query": ["self_attention_res_proj.weight"],
    "before_mixer.key_gain": ["self_attention_res_norm.weight"],
    "before_mixer.gain": ["input_layernorm.weight"],
    "before_ffn.query": ["mlp_res_proj.weight"],
    "before_ffn.key_gain": ["mlp_res_norm.weight"],
    "before_ffn.gain": ["post_attention_layernorm.weight"],
    "mixer.qkv": [f"self_attn.{x}_proj.weight" for x in "qkv"],
    "mixer.conv": [f"self_attn.{x}_conv1d.weight" for x in "qkv"],
    "mixer.beta": ["self_attn.b_proj.weight"],
    "mixer.decay_down": ["self_attn.f_a_proj.weight"],
    "mixer.decay_up": ["self_attn.f_b_proj.weight"],
    "mixer.dt_bias": ["self_attn.dt_bias"],
    "mixer.a_log": ["self_attn.A_log"],
    "mixer.gain": ["self_attn.o_norm.weight"],
    "mixer.q_down": ["self_attn.q_a_proj.weight"],
    "mixer.q_gain": ["self_attn.q_a_layernorm.weight"],
    "mixer.q_up": ["self_attn.q_b_proj.weight"],
    "mixer.kv_down": ["self_attn.kv_a_proj_with_mqa.weight"],
    "mixer.kv_gain": ["self_attn.kv_a_layernorm.weight"],
    "mixer.gate": ["self_attn.g_proj.weight"],
    "mixer.out": ["self_attn.o_proj.weight"],
    "ffn.gate_up": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "ffn.down": ["mlp.down_proj.weight"],
    "ffn.router": [f"{MOE}.gate.weight"],
    "ffn.bias": [f"{MOE}.gate.e_score_correction_bias"],
    "ffn.latent_down": [f"{MOE}.routed_expert_down_proj.weight"],
    "ffn.latent_gain": [f"{MOE}.routed_expert_norm.weight"],
    "ffn.latent_up": [f"{MOE}.routed_expert_up_proj.weight"],
    "ffn.shared_gate_up": [f"{MOE}.shared_experts.{x}_proj.weight" for x in ("gate", "up")],
    "ffn.shared_down": [f"{MOE}.shared_experts.down_proj.weight"],
}
EXPERT_NAMES = {"ffn.routed.gate_up": ["w1", "w3"], "ffn.routed.down": ["w2"]}
IN_FP32 = ("conv1d.weight", "dt_bias", "A_log", "o_norm.weight", "e_score_correction_bias")


class Span(NamedTuple):
    """Consecutive elements of one of our tensors, flattened."""

    name: str
    start: int
    size: int


class Released(NamedTuple):
    """A tensor of the release. Its elements are those of its spans, end to end."""

    name: str
    shape: tuple[int, ...]
    spans: list[Span]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.name.endswith(IN_FP32) else torch.bfloat16

    @property
    def routed(self) -> bool:
        return f"{MOE}.experts." in self.name


def read_config(released: dict[str, Any]) -> ModelConfig:
    """The model of a `kimi_k3` or `kimi_linear` config.json."""
    text = released.get("text_config", released)
    flat = text | {f"linear_attn_config.{key}": value for key, value in text.get("linear_attn_config", {}).items()}
    for key in (*SETTINGS.values(), *FIXED, "linear_attn_config.full_attn_layers"):
        require(flat.get(key) is not None, f"config.json has no {key}, so it is not a Kimi K3 model.")
    for key, value in FIXED.items():
        require(flat[key] == value, f"config.json has {key}={flat[key]}; only K3's value, {value}, is supported.")
    mla_layers = flat["linear_attn_config.full_attn_layers"]  # counted from 1
    mixers = "".join("M" if layer + 1 in mla_layers else "K" for layer in range(flat["num_hidden_layers"]))
    require(mixers.endswith("M"), "config.json ends on a KDA layer; K3's last layer is MLA.")
    period = next(n for n in range(1, len(mixers) + 1) if (mixers[:n] * len(mixers)).startswith(mixers[:-1]))
    vision = released_vision.read_config(released.get("vision_config"))
    return ModelConfig(
        pattern=mixers[:period], vision=vision, **{ours: flat[theirs] for ours, theirs in SETTINGS.items()}
    )


def write_config(
    config: ModelConfig, longest_row: int, end_of_text: int | None, placeholder: int | None = None, packed: bool = False
) -> dict[str, Any]:
    """A `kimi_k3` config.json; or, with no tower, its `text_config` alone. `packed` is for MXFP4 experts."""
    others = {"attnres": not config.attnres, "latent": not config.latent}
    others |= {name: math.isinf(getattr(config, name)) for name in ("gate_cap", "up_cap")}
    settings = ", ".join(f"model.{name}={getattr(config, name)}" for name, differs in others.items() if differs)
    require(not settings, f"The released format holds K3 alone, and not a model with {settings}: keep using the run.")
    text = _text_config(config, longest_row, end_of_text)
    text |= {"quantization_config": mxfp4.QUANTIZATION_CONFIG} if packed else {}
    return released_vision.write_config(config, text, placeholder) if config.vision.layers else text


def _text_config(config: ModelConfig, longest_row: int, end_of_text: int | None) -> dict[str, Any]:
    flat = {theirs: getattr(config, ours) for ours, theirs in SETTINGS.items()} | FIXED
    for key, letter in {"kda_layers": "K", "full_attn_layers": "M"}.items():
        flat[f"linear_attn_config.{key}"] = [layer for layer, mixer in enumerate(config.mixers, 1) if mixer == letter]
    nested = {key.partition(".")[2]: flat.pop(key) for key in list(flat) if "." in key}
    return flat | {
        "model_type": "kimi_linear",
        "architectures": ["KimiLinearForCausalLM"],
        "auto_map": {
            "AutoConfig": "configuration_kimi_k3.KimiLinearConfig",
            "AutoModel": "modeling_kimi_linear.KimiLinearModel",
            "AutoModelForCausalLM": "modeling_kimi_linear.KimiLinearForCausalLM",
        },
        "linear_attn_config": nested,
        "num_key_value_heads": config.mla_heads,
        "topk_method": "noaux_tc",
        "use_grouped_topk": True,
        "topk_group": 1,
        "num_nextn_predict_layers": 0,
        "initializer_range": config.init_std,
        "max_position_embeddings": longest_row,
        "bos_token_id": end_of_text,  # in training, it opens each document as well as closing it
        "eos_token_id": end_of_text,
        "pad_token_id": None,
        "dtype": "bfloat16",
        "use_cache": True,
    }


def layout(config: ModelConfig) -> Iterator[Released]:
    """Every tensor that the release has, as it names and shapes it."""
    prefix = LANGUAGE if config.vision.layers else ""
    yield from (released._replace(name=prefix + released.name) for released in _language_model(config.released))
    for ours, theirs, shape in released_vision.layout(config):
        yield Released(theirs, shape, [Span(ours, 0, math.prod(shape))])


def _language_model(config: ModelConfig) -> Iterator[Released]:
    for name, tensor in K3(config).state_dict().items():
        tensor = tensor[None] if name.endswith("query") else tensor[:, None] if name.endswith("conv") else tensor
        if name in MODEL_NAMES:
            yield Released(MODEL_NAMES[name], tensor.shape, [Span(name, 0, tensor.numel())])
            continue
        _, layer, ours = name.split(".", 2)
        if ours == "mixer.v_up":
            yield _keys_and_values(config, layer)
        elif ours != "mixer.k_up":
            if ours in EXPERT_NAMES:
                names = [f"{MOE}.experts.{e}.{w}.weight" for e in range(config.experts) for w in EXPERT_NAMES[ours]]
                tensor = tensor.flatten(0, 1)
            else:
                names = LAYER_NAMES[ours]
            shape, size = (len(tensor) // len(names), *tensor.shape[1:]), tensor.numel() // len(names)
            for index, theirs in enumerate(names):
                yield Released(f"model.layers.{layer}.{theirs}", shape, [Span(name, index * size, size)])


def _keys_and_values(config: ModelConfig, layer: str) -> Released:
    """The release has one matrix for both, with each head's key rows and then its value rows."""
    rows = {"k_up": config.key_dim, "v_up": config.value_dim}
    sizes = {f"layers.{layer}.mixer.{ours}": count * config.kv_rank for ours, count in rows.items()}
    spans = [Span(name, head * size, size) for head in range(config.mla_heads) for name, size in sizes.items()]
    shape = config.mla_heads * sum(rows.values()), config.kv_rank
    return Released(f"model.layers.{layer}.self_attn.kv_b_proj.weight", shape, spans)
