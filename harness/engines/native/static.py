"""Decides whether a model is known to be static in training mode, so that `engine.schedule=auto` may run it natively.

To run *natively* is to run under the hooks of FSDP2 or DDP. A *unit* is a module whose parameters are unsharded
together, usually one block. A *static* model calls its units in the same order for any samples, uses a unit's weights
only inside the unit's call, and never changes a weight.

The built-in models are static, and so are the published families in `FAMILIES`.
tests/engines/test_architectures.py trains each family under the strict guards of the native schedule.
"""

from torch import nn

from harness.compat.torch_names import has_own_state_dict, is_defined_in, module_hooks
from harness.distributed.watchdog.stacks import is_users_file
from harness.engines.gradient_hooks import has_hooks
from harness.engines.layout import Layout
from harness.engines.tree import ModuleTree, model_of

# The static families of each library. A family is named by its Python module: "llama" is `transformers.models.llama`.
FAMILIES = {
    "transformers": "bart bert bloom camembert cohere deberta_v2 deit dinov2 distilbert electra falcon gemma gemma2 "
    "gemma3 gpt2 gpt_bigcode gpt_neox gptj granite llama marian mbart ministral mistral mixtral modernbert mt5 olmo "
    "olmo2 olmo3 opt pegasus phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe roberta smollm3 stablelm starcoder2 t5 vit "
    "xlm_roberta",
    "timm": "convnext deit efficientnet mobilenetv3 regnet resnet swin_transformer vision_transformer",
    "torchvision": "convnext efficientnet mobilenetv2 mobilenetv3 regnet resnet swin_transformer",
}
_BUILT_IN = "harness.models."
_MODELS = [_BUILT_IN]
_MODELS += [f"{library}.models.{family}." for library, families in FAMILIES.items() for family in families.split()]
# The packages that define the layers of the static models.
_LAYERS = ["torch.nn.modules.", "torchvision.ops.", "timm.layers.", "timm.models._efficientnet_blocks."]
_LAYERS += ["transformers.activations.", "transformers.pytorch_utils.", "peft.tuners.lora.layer."]
_LAYERS += ["harness.init.teachers.", "harness.engines.transforms.float8."]


def why_not_static(layout: Layout) -> str | None:
    """Return why the model or a teacher in `layout` is not known to be static, or None if they all are."""
    tree = layout.root.module
    for model in (model_of(tree), *(teacher.module for teacher in layout.teachers)):
        if not is_defined_in(type(model), *_MODELS):
            return f"{type(model).__name__} is not a class that is known to be static"
    task_modules = set(tree.task_modules.values()) if isinstance(tree, ModuleTree) else set()
    for path, module in tree.named_modules():
        is_bare_container = module in task_modules and type(module) is nn.Module
        if not is_bare_container and (reason := _obstacle_in(module)):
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
    """Return why one module, without its children, is not known to be static, or None if there is no reason.

    The result completes a sentence that starts with the module's name, as "has a hook" does.
    """
    if not is_defined_in(type(module), *_MODELS, *_LAYERS):
        return f"is a {type(module).__name__}, which is not known to be static"
    if not all(is_defined_in(hook, _BUILT_IN) for hook in module_hooks(module)):
        return "has a hook"
    if has_own_state_dict(module):
        return "has its own code for saving or loading its state"
    attributes = vars(module)
    classes = type(module).__mro__[:-2]  # without nn.Module and object
    members = [member for holder in (module, *classes) for member in vars(holder).values()]
    if "forward" in attributes or any(map(_is_users_function, members)):
        return "has been given code of your own"
    if any(value for name, value in attributes.items() if "layerdrop" in name or "layer_drop" in name):
        return "skips layers at random"
    enabled_flags = [name for name, value in attributes.items() if value is True]
    if any(name.endswith("_checkpointing") and "supports" not in name for name in enabled_flags):
        return "does its own checkpointing"
    if attributes.get("max_norm") is not None or attributes.get("sparse"):
        return "renormalises its rows, or has sparse gradients"
    return None


def _is_users_function(value: object) -> bool:
    function = getattr(value, "func", value) if callable(value) else None  # unwraps a partial
    code = getattr(function, "__code__", None)
    return bool(code and is_users_file(code.co_filename) and not is_defined_in(function, _BUILT_IN))
