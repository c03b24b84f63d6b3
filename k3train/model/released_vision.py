"""The vision tower and its projector in the released format: their settings, and their names for our tensors."""

from collections.abc import Iterator
from typing import Any

from k3train.config.model import ModelConfig
from k3train.config.vision import VisionConfig
from k3train.data.media import pixels
from k3train.errors import require
from k3train.model.vision import PROJECTOR_EPS, Vision

PLACEHOLDER, PREPROCESSOR = "media_placeholder_token_id", "preprocessor_config.json"
ALL_HEADS = "qkv_hidden_size"
CLIPS = "clip_attention"  # ours: the released code has joint attention alone
SETTINGS = {
    "layers": "vt_num_hidden_layers",
    "hidden": "vt_hidden_size",
    "heads": "vt_num_attention_heads",
    "mlp_width": "vt_intermediate_size",
    "table_rows": "init_pos_emb_height",
    "table_columns": "init_pos_emb_width",
}
FIXED = {
    "patch_size": pixels.PATCH,
    "patch_embed_proj_bias": False,
    "pos_emb_type": "divided_fixed",
    "pos_emb_interpolation_mode": "bilinear",
    "norm_type": "rmsnorm",
    "attn_bias": False,
    "linear_bias": False,
    "mlp_type": "mlp2",
    "activation_func": "gelu_pytorch_tanh",
    "merge_type": "sd2_tpool",
    "merge_kernel_size": [pixels.MERGE, pixels.MERGE],
    "mm_projector_type": "patchmergerv2",
    "projector_hidden_act": "gelu",
    "projector_ln_eps": PROJECTOR_EPS,
}
IMAGE_SETTINGS = {
    "patch_size": pixels.PATCH,
    "merge_kernel_size": pixels.MERGE,
    "patch_limit_on_one_side": pixels.LONGEST_SIDE // pixels.PATCH,
    "fixed_output_tokens": None,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "transparent_bg_fill_stage": "after_resize",
    "transparent_bg_config": {
        "pattern": "chessboard",
        "chessboard_square_size": pixels.SQUARE,
        "chessboard_square_on_top_left": True,
        "chessboard_white_value": pixels.WHITE,
        "chessboard_gray_value": pixels.GREY,
    },
}

NAMES = {
    "tower.patch": "vision_tower.patch_embed.proj",
    "tower.positions": "vision_tower.patch_embed.pos_emb",
    "tower.gain": "vision_tower.encoder.final_layernorm",
    "projector.up": "mm_projector.proj.0",
    "projector.down": "mm_projector.proj.2",
    "projector.gain": "mm_projector.post_norm",
}
BLOCK_NAMES = {
    "attention_gain": "norm0",
    "qkv": "wqkv",
    "out": "wo",
    "mlp_gain": "norm1",
    "up": "mlp.fc0",
    "down": "mlp.fc1",
}


def read_config(released: dict[str, Any] | None) -> VisionConfig:
    """From the `vision_config`, if there is one."""
    if not released:
        return VisionConfig()
    for key in (*SETTINGS.values(), ALL_HEADS, *FIXED):
        require(released.get(key) is not None, f"config.json has no vision_config.{key}, so its tower is not K3's.")
    for key, value in FIXED.items():
        require(released[key] == value, f"config.json has {key}={released[key]}; only K3's {value} is supported.")
    sizes = {ours: released[theirs] for ours, theirs in SETTINGS.items()}
    head_dim = released[ALL_HEADS] // max(sizes["heads"], 1)
    return VisionConfig(head_dim=head_dim, clips=released.get(CLIPS, "joint"), **sizes)


def write_config(config: ModelConfig, text: dict[str, Any], placeholder: int | None) -> dict[str, Any]:
    """A `kimi_k3` config.json around this `text_config`."""
    tower, model = config.vision, "KimiK3ForConditionalGeneration"
    vision = {theirs: getattr(tower, ours) for ours, theirs in SETTINGS.items()} | FIXED
    vision |= {
        ALL_HEADS: tower.heads * tower.head_dim,
        "init_pos_emb_time": pixels.CLIP_FRAMES,
        "mm_hidden_size": tower.hidden,
        "text_hidden_size": config.hidden,
        "_attn_implementation": "flash_attention_2",
    }
    return {
        key: text[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "tie_word_embeddings")
    } | {
        "model_type": "kimi_k3",
        "architectures": [model],
        "auto_map": {"AutoConfig": "configuration_kimi_k3.KimiK3Config"}
        | dict.fromkeys(("AutoModel", "AutoModelForCausalLM"), f"modeling_kimi_k3.{model}"),
        PLACEHOLDER: placeholder,
        "image_placeholder": "<|kimi_image_placeholder|>",
        "ignore_index": -100,
        "text_config": text,
        "vision_config": vision | ({} if tower.clips == "joint" else {CLIPS: tower.clips}),
    }


def layout(config: ModelConfig) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each tensor's name here, and its name and shape in the release."""
    tower = config.vision
    shapes = {
        "tower.patch": (tower.hidden, 3, pixels.PATCH, pixels.PATCH),
        "tower.positions": (tower.table_rows, tower.table_columns, tower.hidden),
    }
    names = NAMES | {
        f"tower.blocks.{block}.{ours}": f"vision_tower.encoder.blocks.{block}.{theirs}"
        for block in range(tower.layers)
        for ours, theirs in BLOCK_NAMES.items()
    }
    for name, declared in Vision(tower, config.hidden).declared.items() if tower.layers else ():
        yield name, f"{names[name]}.weight", shapes.get(name, declared.shape)
