"""Tiny versions of the architectures in transformers, timm and torchvision, each with a batch that it takes."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

SAMPLES, LENGTH, VOCABULARY, SIDE = 4, 8, 64, 64
MOST_PARAMETERS = 6_000_000

# The first of these mappings that has a model type decides which head it gets.
_HEADS = {
    "CAUSAL_LM": "tokens",
    "MASKED_LM": "tokens",
    "SEQ_TO_SEQ_CAUSAL_LM": "pairs",
    "SEQUENCE_CLASSIFICATION": "tokens",
    "IMAGE_CLASSIFICATION": "pixels",
    "CTC": "sound",
}
_SMALL = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim pooler_hidden_size",
    48: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim d_inner dff ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_key_value_heads "
    "num_experts_per_tok moe_k num_experts_per_token num_conv_pos_embedding_groups",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    16: "head_dim d_kv d_head rotary_dim kv_lora_rank q_lora_rank v_head_dim num_conv_pos_embeddings",
    8: "qk_rope_head_dim qk_nope_head_dim",
    1: "n_group topk_group first_k_dense_replace",
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size "
    "max_position_embeddings n_positions image_size",
}
_SETTINGS = {name: value for value, names in _SMALL.items() for name in names.split()}
# Tried in turn on a timm family's smallest member, until it has few enough parameters.
_TIMM_CUTS: list[dict[str, Any]] = [
    {"depth": 2, "embed_dim": 48, "num_heads": 2},
    {"depth": 2},
    {"depths": (1, 1, 2, 1)},
    {"layers": (1, 1, 2, 1)},
    {"depths": (1, 2, 1)},
    {"block_config": (2, 2)},
    {},
]
_TORCHVISION = [
    *("squeezenet1_1", "shufflenet_v2_x0_5", "mobilenet_v2", "mobilenet_v3_small", "mnasnet0_5", "regnet_y_400mf"),
    *("regnet_x_400mf", "efficientnet_b0"),
]


@dataclass(frozen=True)
class Architecture:
    name: str
    build: Callable[[], nn.Module]
    takes: str  # "tokens", "pairs", "pixels", "sound" or "images"

    def inputs(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        if self.takes in ("tokens", "pairs"):
            return torch.randint(5, VOCABULARY, (SAMPLES, LENGTH), generator=generator)
        return torch.randn(SAMPLES, *((8000,) if self.takes == "sound" else (3, SIDE, SIDE)), generator=generator)

    def loss(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """A mean over the samples that depends on every output."""
        if self.takes == "images":
            output = model(inputs)
        else:
            name = {"pixels": "pixel_values", "sound": "input_values"}.get(self.takes, "input_ids")
            output = model(**{name: inputs}, **({"decoder_input_ids": inputs} if self.takes == "pairs" else {})).logits
        logits = output.float().reshape(len(inputs), -1, output.shape[-1])
        return -logits.log_softmax(-1)[..., 1].mean()


def architectures() -> Iterator[Architecture]:
    """The candidates. Some cannot be made tiny in this way, and then fail to build or to run in plain PyTorch."""
    seen = set()
    for head, takes in _HEADS.items():
        for kind, names in getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES").items():
            if kind not in seen and kind != "timm_wrapper":
                seen.add(kind)
                name = names if isinstance(names, str) else names[0]
                yield Architecture(f"transformers/{kind}", partial(_from_transformers, name), takes)
    for family in timm.list_modules():
        yield Architecture(f"timm/{family}", partial(_from_timm, family), "images")
    zoo = torchvision.models
    for name in _TORCHVISION:
        yield Architecture(f"torchvision/{name}", partial(zoo.get_model, name, num_classes=10), "images")
    stages = [zoo.convnext.CNBlockConfig(8, 16, 2), zoo.convnext.CNBlockConfig(16, None, 2)]
    small = {
        "resnet": partial(zoo.ResNet, zoo.resnet.BasicBlock, [1, 1, 1, 1]),
        "densenet": partial(zoo.DenseNet, 8, (2, 2), 16, memory_efficient=True),
        "vit": partial(zoo.VisionTransformer, SIDE, 16, 2, 2, 32, 48, dropout=0.1),
        "swin": partial(zoo.SwinTransformer, [4, 4], 16, [2, 2], [2, 2], [4, 4]),
        "convnext": partial(zoo.ConvNeXt, stages, 0.1),
        "maxvit": partial(zoo.MaxVit, (SIDE, SIDE), 16, 4, [16, 32], [1, 1], 8, 0.1),
    }
    for name, build in small.items():
        yield Architecture(f"torchvision/{name}", partial(build, num_classes=10), "images")


def _size(build: Callable[[], nn.Module]) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build().parameters())


def _from_transformers(class_name: str) -> nn.Module:
    kind = getattr(transformers, class_name)
    config = _shrunk(kind.config_class())
    config.use_cache = False
    if _size(partial(kind, config)) > MOST_PARAMETERS:
        raise ValueError("it is too large")
    return kind(config)


def _shrunk(config: Any) -> Any:
    changes: dict[str, Any] = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrunk(value)
        elif name in _SETTINGS and type(value) is int:
            changes[name] = _SETTINGS[name]
        elif name.endswith("_token_id") and type(value) is int and value >= VOCABULARY:
            changes[name] = 1
        elif value is None and name in ("head_dim", "num_key_value_heads", "num_experts_per_tok"):
            changes[name] = _SETTINGS[name]
        elif name.endswith("layer_types") and isinstance(value, list | tuple):
            changes[name] = [value[0], next((it for it in value if it != value[0]), value[0])]
        elif name == "depths":
            changes[name] = [1] * len(value)
        elif name == "conv_dim":
            changes[name] = [16] * len(value)
    return type(config)(**changes)


def _from_timm(family: str) -> nn.Module:
    names = timm.list_models(module=family)
    small = [
        it
        for word in ("test", "atto", "femto", "pico", "nano", "xxs", "tiny", "0", "small")
        for it in names
        if word in it
    ]
    entry = inspect.getmodule(timm.models.model_entrypoint(names[0]))
    sized = [{"img_size": SIDE}, {}] if "img_size" in inspect.getsource(entry) else [{}]  # type: ignore[arg-type]
    for name in list(dict.fromkeys([*small, *names]))[:3]:
        for options in ({"num_classes": 10} | cut | size for cut in _TIMM_CUTS for size in sized):
            try:
                if _size(partial(timm.create_model, name, **options)) <= MOST_PARAMETERS:
                    return timm.create_model(name, **options)
            except Exception:  # it has no such option
                continue
    raise ValueError("it is too large")
