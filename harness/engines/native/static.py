"""Which models `engine.schedule=auto` runs natively: those that are known to be static in training mode.

A static model calls each unit in one order whatever its samples are, uses a unit's weights only inside that call, and
never changes them. That is known of the built-in models, and of the published families below, each of which
tests/engines/test_architectures.py trains under the strict guards of the native schedule.
"""

from torch import nn

from harness.compat.torch_names import has_own_state_dict, module_hooks
from harness.distributed.watchdog.stacks import is_users_file
from harness.engines.gradient_hooks import has_hooks
from harness.engines.layout import Layout
from harness.engines.tree import Tree, model_of

FAMILIES = {
    "transformers": "bart bert bloom camembert cohere deberta_v2 deit dinov2 distilbert electra falcon gemma gemma2 "
    "gemma3 gpt2 gpt_bigcode gpt_neox gptj granite llama marian mbart ministral mistral mixtral modernbert mt5 olmo "
    "olmo2 olmo3 opt pegasus phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe roberta smollm3 stablelm starcoder2 t5 vit "
    "xlm_roberta",
    "timm": "convnext deit efficientnet mobilenetv3 regnet resnet swin_transformer vision_transformer",
    "torchvision": "convnext efficientnet mobilenetv2 mobilenetv3 regnet resnet swin_transformer",
}
_MODELS = (
    "harness.models.",
    *(f"{library}.models.{it}." for library, names in FAMILIES.items() for it in names.split()),
)
# The layers from which those models are made.
_LAYERS = (
    *("torch.nn.modules.", "torchvision.ops.", "timm.layers.", "timm.models._efficientnet_blocks."),
    *("transformers.activations.", "transformers.pytorch_utils.", "peft.tuners.lora.layer.", "harness.init.teachers."),
)


def obstacle(layout: Layout) -> str | None:
    """Why the layout's model, or one of its teachers, is not known to be static. None if all are."""
    tree = layout.root.module
    for model in (model_of(tree), *(teacher.module for teacher in layout.teachers)):
        if not _is_from(type(model), _MODELS):
            return f"{type(model).__name__} is not a class that is known to be static"
    holders = set(tree.task_modules.values()) if isinstance(tree, Tree) else set()
    for path, module in tree.named_modules():
        is_holder = module in holders and type(module) is nn.Module
        if not is_holder and (reason := _obstacle_in(module)):
            return f"{path or 'the model'} {reason}"
    for param in layout.params:
        if has_hooks(param.tensor) or type(param.tensor) is not nn.Parameter:
            return f"{param.name} has a hook, or a class of its own"
    if layout.views_of_parameters():
        return "the model keeps a view of a parameter"
    if not {unit.path for unit in layout.units} <= {unit.path for unit in Layout(tree, None).units}:
        return "engine.wrap names other units than the model's blocks"
    return None


def _obstacle_in(module: nn.Module) -> str | None:
    if not _is_from(type(module), (*_MODELS, *_LAYERS)):
        return f"is a {type(module).__name__}, which is not known to be static"
    if any(not f"{getattr(hook, '__module__', '')}.".startswith("harness.models.") for hook in module_hooks(module)):
        return "has a hook"
    if has_own_state_dict(module):
        return "has a hand in saving and loading"
    functions = [*vars(module).values(), *(it for kind in type(module).__mro__[:-2] for it in vars(kind).values())]
    if "forward" in vars(module) or any(map(_is_users_function, functions)):
        return "has been given code of your own"
    settings = vars(module)
    if any(value for name, value in settings.items() if "layerdrop" in name or "layer_drop" in name):
        return "skips layers at random"
    if any(
        value is True for name, value in settings.items() if name.endswith("_checkpointing") and "supports" not in name
    ):
        return "does its own checkpointing"
    if settings.get("max_norm") is not None or settings.get("sparse"):
        return "renormalises its rows, or has sparse gradients"
    return None


def _is_from(kind: type, packages: tuple[str, ...]) -> bool:
    return f"{kind.__module__}.".startswith(packages)


def _is_users_function(value: object) -> bool:
    function = getattr(value, "func", value) if callable(value) else None  # of a partial
    code = getattr(function, "__code__", None)
    return bool(code and is_users_file(code.co_filename) and not _is_from(function, ("harness.models.",)))  # type: ignore[arg-type]
