"""Every internal of a library that the harness uses. A failure here says which one has moved, or is not listed.

An internal is a name that starts with an underscore, or one that its library does not document.
"""

import ast
import importlib.util
import io
import pkgutil
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torchmetrics
import transformers
from hydra import initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from PIL import Image

from harness import Trainer
from harness.training.trainer import components_of
from tests import toys
from tests.pretrained import tiny
from tests.running import ENGINES, on_ranks
from tests.test_style import TREES

ENGINE_FILES = [f"harness/engines/on_demand/{name}.py" for name in ("ddp", "fairscale", "fsdp1", "fsdp2")]
# For each library, the documented submodules that the source uses. A library's top-level module is always public.
PUBLIC_MODULES = {
    "PIL": "Image ImageColor ImageDraw ImageOps",
    "fsspec": "callbacks",
    "huggingface_hub": "errors",
    "hydra": "core.config_store core.hydra_config errors experimental.callback main plugins.search_path_plugin types "
    "utils",
    "numpy": "polynomial.polynomial random",
    "omegaconf": "errors",
    "pyarrow": "ipc parquet",
    "pycocotools": "coco cocoeval",
    "rich": "console progress table text",
    "rouge_score": "rouge_scorer",
    "safetensors": "torch",
    "torch": "amp autograd autograd.function autograd.graph backends.cuda backends.cudnn compiler cpu cuda distributed "
    "distributed.device_mesh distributed.fsdp distributed.tensor futures hub jit library linalg nn nn.functional "
    "nn.init nn.parallel nn.utils nn.utils.parametrize nn.utils.rnn optim optim.lr_scheduler overrides profiler "
    "random serialization utils.checkpoint utils.data utils.tensorboard",
    "torchao": "float8",
    "torchmetrics": "functional.text functional.text.squad",
    "torchvision": "datasets models models.detection models.detection.ssd models.segmentation ops transforms.v2 "
    "transforms.v2.functional tv_tensors utils",
}
# For each module or class, its internals that have no underscore.
UNDOCUMENTED = {
    "fairscale.internal.reduce_scatter_bucketer": "dist enable_nccl_base_collectives",
    "fairscale.nn.data_parallel.fully_sharded_data_parallel": "FullyShardedDataParallel TrainingState.BACKWARD_PRE "
    "dist enable_nccl_base_collectives get_fsdp_instances torch",
    "fairscale.optim.grad_scaler": "OptState.UNSCALED ShardedGradScaler",
    "huggingface_hub.utils": "tqdm",
    "hydra.core.config_search_path": "ConfigSearchPath.prepend SearchPathQuery",
    "hydra.core.global_hydra.GlobalHydra": "config_loader instance",
    "hydra.core.object_type.ObjectType": "CONFIG GROUP",
    "hydra.core.override_parser.overrides_parser.OverridesParser": "create parse_override parse_overrides",
    "hydra.core.plugins.Plugins": "instance register",
    "hydra.plugins.config_source": "ConfigResult ConfigSource.full_path",
    "omegaconf.resolvers.oc": "env",
    "peft": "PEFT_TYPE_TO_CONFIG_MAPPING",
    "peft.tuners.tuners_utils": "BaseTunerLayer.get_base_layer",
    "peft.utils": "AuxiliaryTrainingWrapper TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING",
    "tensorboard.compat.proto.event_pb2": "Event",
    "tensorboard.compat.proto.summary_pb2": "Summary",
    "tensorboard.plugins.hparams.api_pb2": "DATA_TYPE_BOOL DATA_TYPE_FLOAT64 DATA_TYPE_STRING Experiment",
    "tensorboard.plugins.hparams.metadata": "EXPERIMENT_TAG NULL_TENSOR create_summary_metadata",
    "tensorboard.plugins.hparams.plugin_data_pb2": "HParamsPluginData",
    "tensorboard.plugins.hparams.summary_v2": "hparams_pb",
    "timm.models": "load_pretrained",
    "torch._C": "DisableTorchFunctionSubclass",
    "torch._C._dynamo.eval_frame": "set_code_exec_strategy",
    "torch._inductor.config": "patch",
    "torch.distributed.checkpoint.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex "
    "TensorProperties TensorStorageMetadata",
    "torch.distributed.fsdp._common_utils": "HandleTrainingState.BACKWARD_POST HandleTrainingState.IDLE "
    "TrainingState.FORWARD_BACKWARD TrainingState.IDLE",
    "torch.distributed.fsdp.sharded_grad_scaler": "ShardedGradScaler",
    "torch.hub": "HASH_REGEX",
    "torch.multiprocessing.reductions": "StorageWeakRef",
    "torch.nn.modules.module": "register_module_parameter_registration_hook",
    "torch.optim.adamw": "adamw",
    "torch.utils._pytree": "tree_flatten tree_leaves tree_map tree_map_only tree_unflatten",
    "torch.utils.flop_counter": "FlopCounterMode",
    "torchao.float8.float8_linear": "Float8Linear",
    "transformers.conversion_mapping": "get_model_conversion_mapping",
    "transformers.core_model_loading": "WeightConverter.add_tensor WeightConverter.convert "
    "WeightConverter.source_patterns WeightRenaming dot_natural_key rename_source_key revert_weight_conversion",
    "transformers.modeling_utils": "ALL_ATTENTION_FUNCTIONS PreTrainedModel",
}
IN_SOME_RELEASES = ["timm.models.get_model_args"]  # the source does without these where they are missing
# Internals that can be looked up from their module.
GLOBAL = [
    *(f"{owner}.{name}" for owner, names in UNDOCUMENTED.items() for name in names.split()),
    "atexit._run_exitfuncs",
    "sys._current_frames",
    "threading._threading_atexits",
    "weakref.finalize._registry",
    "atexit._clear",
    "copy._deepcopy_dispatch",
    "sys._getframe",
    "weakref.finalize._exitfunc",
    "multiprocessing.util._exit_function",
    "omegaconf.DictConfig._get_root",
    *(f"torch.{name}" for name in ("_fused_adam_", "_fused_adamw_", "_foreach_add_", "_foreach_sub_")),
    *(f"torch.optim.optimizer._global_optimizer_{when}_hooks" for when in ("pre", "post")),
    "torch.autograd._profiler_enabled",
    "torch._foreach_copy_",
    "torch._foreach_lerp_",
    "torch._foreach_mul_",
    "torch._foreach_norm",
    "torch._C._nn.flatten_dense_tensors",
    "torch._dynamo",
    "torch._dynamo.utils.guard_failures",
    "torch._dynamo.config.recompile_limit",
    "torch._dynamo.eval_frame._debug_get_cache_entry_list",
    "torch._C._dynamo.eval_frame._FrameExecStrategy",
    "torch._C._dynamo.eval_frame._FrameAction",
    "torch._inductor.config.fallback_random",
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.fake_tensor.FakeTensorMode",
    "torch._C._disabled_torch_function_impl",
    "torch.Tensor._make_wrapper_subclass",
    "torch.UntypedStorage._cdata",
    "torch._C._distributed_c10d._dump_nccl_trace",
    "torch._C._distributed_c10d._dump_nccl_trace_json",
    "torch.ops.aten._has_compatible_shallow_copy_type",
    "torch.ops.aten.add.Tensor._schema",
    "torch.ops.aten._grouped_mm",
    "torch.distributed._functional_collectives.all_to_all_single_autograd",
    "torch.distributed._functional_collectives._resolve_group",
    "torch.distributed._functional_collectives._resolve_group_name",
    "torch.distributed.distributed_c10d._get_group_size_by_name",
    "torch.ops._c10d_functional",
    "transformers.PretrainedConfig._attn_implementation",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
    "torch.ops.aten._adaptive_avg_pool2d_backward",
    "torch.ops.aten._adaptive_avg_pool3d_backward",
    "torch.nn.Module._save_to_state_dict",
    "torch.nn.Module._load_from_state_dict",
    "torch.nn.modules.batchnorm._NormBase",
    "torch.nn.modules.module._global_forward_hooks",
    "torch.nn.modules.module._global_forward_pre_hooks",
    "torch.nn.modules.batchnorm._BatchNorm",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch.utils._python_dispatch._disable_current_modes",
    "torch.utils.data._utils.collate.default_collate_fn_map",
    "torch.utils.data._utils.collate.collate_tensor_fn",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.distributed.distributed_c10d.default_pg_timeout",
    "torch.distributed.distributed_c10d.default_pg_nccl_timeout",
    "torch.distributed._all_gather_base",
    "torch.distributed._reduce_scatter_base",
    *(f"torch.distributed.fsdp._runtime_utils.{name}" for name in ("_lazy_init", "_unshard", "_reshard")),
    *(f"torch.distributed.fsdp._runtime_utils.{name}" for name in ("_reduce_grad", "_offload_grad")),
    "torch.distributed.fsdp._runtime_utils._wait_for_computation_stream",
    *(f"torch.Tensor.{name}" for name in ("_version", "_backward_hooks", "_post_accumulate_grad_hooks", "_lazy_clone")),
    *(f"torch._C.{name}" for name in ("_current_graph_task_id", "_storage_Use_Count", "_storage_address")),
    *(f"torch._C.{name}" for name in ("_swap_tensor_impl", "_are_functorch_transforms_active", "_DisableFuncTorch")),
    *(f"torch._C.{name}" for name in ("_len_torch_dispatch_stack", "_DisableAutocast", "_set_grad_enabled")),
    *(f"torch._C._autograd._{verb}_saved_tensors_default_hooks" for verb in ("push", "pop", "top")),
    "torch.autograd._unsafe_preserve_version_counter",
    "torch.distributed.fsdp.sharded_grad_scaler.ShardedGradScaler._unscale_grads_",
    "fairscale.optim.grad_scaler._refresh_per_optimizer_state",
    "fairscale.optim.grad_scaler.ShardedGradScaler._amp_update_scale_cpu_",
]
OF_AN_OPTIMIZER = ["_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"]
OF_A_METRIC = ["_reductions", "_defaults", "_computed", "_update_count", "_to_sync"]
OF_A_TRANSFORMERS_MODEL = [
    "_keys_to_ignore_on_load_missing",
    "_keys_to_ignore_on_load_unexpected",
    "_weight_conversions",
]
OF_A_MODULE = ["_parameters", "_modules", "_buffers", "_non_persistent_buffers_set", "_state_dict_hooks"]
OF_A_MODULE += ["_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs"]
OF_A_MODULE += ["_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_backward_pre_hooks"]
OF_A_MODULE += ["_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"]
OF_HYDRA = {
    "loader": ["compute_defaults_list", "repository"],
    "repository": ["load_config"],
    "defaults list": ["defaults"],
    "default": ["config_path", "package"],
    "loaded config": ["config", "defaults_list", "provider"],
    "group default": ["group", "value"],
    "override": ["is_delete", "is_sweep_override", "key_or_group", "value"],
}
NOT_PRIVATE = ["_exit", "_asdict", "_fields", "_replace"]  # of os and of named tuples

# The internals of each sharding library, by the object that has them. Those under "transient" exist only at times.
FSDP1 = {
    "handle": [
        *("_all_gather_flat_param", "_training_state", "_skip_writeback_check"),
        *("flat_param", "process_group", "reshard", "uses_sharded_strategy"),
    ],
    "flat": [
        *("_shard_param_infos", "_local_shard", "_params", "_cpu_grad", "_numels_with_padding", "_is_padding_mask"),
        "_full_param_padded",
    ],
    "shard info": ["intra_param_start_idx", "offset_in_shard", "numel_in_shard"],
    "root": [
        *("_gradient_predivide_factor", "_gradient_postdivide_factor"),
        *("_all_handles", "_handle", "_device_handle", "process_group", "training_state"),
        *("_unshard_stream", "_pre_unshard_stream", "_post_backward_stream"),
    ],
    "transient": ["_saved_grad_shard", "_mp_shard"],
}
FSDP2 = {
    "shard": ["_local_tensor"],
    "root": ["_get_fsdp_state", "_is_fsdp_managed_module", "_fsdp_use_orig_params"],
    "state": ["_lazy_init", "_fsdp_param_group", "_comm_ctx", "_device_handle", "_root_post_backward_final_callback"],
    "streams": ["all_gather_copy_in_stream", "all_gather_stream"],
    "group": ["_prefetch_unshard", "fsdp_params", "post_backward", "reshard", "wait_for_unshard"],
    "param": ["all_gather_outputs", "unsharded_accumulated_grad"],
    "transient": ["_unsharded_param", "unsharded_param"],
}
FAIRSCALE = {
    "wrapper": [
        *("_lazy_init", "_free_full_params", "_use_fp32_param_shard", "_rebuild_full_params", "_post_backward_hook"),
        *("_cast_fp32_param_shards_to_fp16", "_free_fp16_param_shard", "_wait_for_previous_optim_step"),
    ],
    "root": [
        *("_streams", "_reducer", "gradient_predivide_factor", "gradient_postdivide_factor", "has_full_params"),
        *("mixed_precision", "move_params_to_cpu", "params", "process_group", "training_state", "world_size"),
    ],
    "streams": ["all_gather", "post_backward"],
    "reducer": ["flush", "reduce_scatter_async"],
    "flat": ["_fp32_shard", "_fp16_shard", "_full_param_padded", "_cpu_grad", "_orig_size", "_is_sharded"],
    "transient": ["_saved_grad_shard"],
}
# For each engine: its library's internals, and the package that defines them.
OF_AN_ENGINE = {
    "fsdp1-flat": (FSDP1, "torch.distributed.fsdp"),
    "fairscale-flat": (FAIRSCALE, "fairscale.nn.data_parallel"),
    "fsdp2": (FSDP2, "torch.distributed.fsdp"),
}
ATTRIBUTES = {*OF_A_MODULE, *OF_AN_OPTIMIZER, *OF_A_METRIC, *OF_A_TRANSFORMERS_MODEL}
ATTRIBUTES |= {name for table in (FSDP1, FSDP2, FAIRSCALE, OF_HYDRA) for names in table.values() for name in names}


def missing_from(holders, table):
    """Return the names in `table` that their objects in `holders` lack."""
    names = ((key, name) for key in table.keys() - {"transient"} for name in table[key])
    return [f"{key}.{name}" for key, name in names if not hasattr(holders[key], name)]


def objects_of(engine, root):
    """Return the library's objects that the engine's table of internals refers to."""
    if engine == "fsdp1-flat":
        flat = root._handle.flat_param
        return {"root": root, "handle": root._handle, "flat": flat, "shard info": flat._shard_param_infos[0]}
    if engine == "fairscale-flat":
        streams = SimpleNamespace(**root._streams)
        wrapper = type(root).__base__  # without the harness's overrides
        return {"root": root, "wrapper": wrapper, "flat": root.params[0], "streams": streams, "reducer": root._reducer}
    state = root._get_fsdp_state()
    group = state._fsdp_param_group
    objects = {"root": root, "shard": next(root.parameters()), "state": state, "streams": state._comm_ctx}
    return objects | {"group": group, "param": group.fsdp_params[0]}


@pytest.mark.parametrize("engine", OF_AN_ENGINE)
def test_private_names_are_where_they_were(engine):
    def missing():
        root = components_of(Trainer(toys.Lm, engine=ENGINES[engine] | {"cpu_offload": True})).engine.root
        return missing_from(objects_of(engine, root), OF_AN_ENGINE[engine][0])

    assert on_ranks(2, missing)[0] == []


@pytest.mark.parametrize("engine", OF_AN_ENGINE)
def test_an_engines_library_still_mentions_its_internals(engine):
    """`hasattr` proves nothing about a transient attribute, or about one that the harness itself assigns."""
    table, package = OF_AN_ENGINE[engine]
    files = Path(importlib.util.find_spec(package).origin).parent.rglob("*.py")
    words = {word for file in files for word in re.findall(r"\w+", file.read_text())}
    assert {name for names in table.values() for name in names} - words == set()


def private_names(tree):
    """Yield the names with an underscore that a module imports, or takes from any object but `self` and `cls`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            words = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            words = ".".join([getattr(node, "module", ""), *(alias.name for alias in node.names)]).split(".")
        else:
            continue
        yield from (word for word in words if word.startswith("_") and not word.endswith("__"))


def own_names(tree):
    """Return the methods that a module defines, and the attributes that they set."""
    stored = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    attributes = {node.attr for node in stored if ast.unparse(node.value) == "self"}
    return attributes | {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}


def test_private_names_are_listed_and_kept_to_compat_and_the_engines():
    listed = {word for name in GLOBAL for word in name.split(".")} | ATTRIBUTES
    for path, tree in TREES.items():
        allowed = listed if path.startswith("harness/compat/") or path in ENGINE_FILES else set()
        if path.startswith("harness/"):
            assert set(private_names(tree)) - own_names(tree) - allowed - set(NOT_PRIVATE) == set(), path


def imported_names(tree):
    """Yield the dotted name of everything that a module imports, or reaches from an import through attributes."""
    bound = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                bound[alias.asname or package] = alias.name if alias.asname else package
                yield alias.name
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                bound[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield f"{node.module}.{alias.name}"
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    for node in set(attributes) - {attribute.value for attribute in attributes}:  # the end of each chain
        first, _, rest = re.match(r"[\w.]*", ast.unparse(node))[0].partition(".")
        if first in bound and rest and not rest.endswith("__"):
            yield f"{bound[first]}.{rest}"


def unlisted_internals(tree):
    """Return what a module takes from the libraries' submodules that are not public, unless it is listed."""
    unlisted = set()
    for name in imported_names(tree):
        library, *rest = name.split(".")
        spec = library not in {*sys.stdlib_module_names, "harness"} and importlib.util.find_spec(library)
        if not spec:  # also for an optional library that is not installed
            continue
        # The library's files tell its submodules from other attributes, so nothing has to be imported.
        path, submodule = Path(spec.origin).parent, []
        while rest and ((path / rest[0]).is_dir() or (path / f"{rest[0]}.py").exists()):
            path /= rest[0]
            submodule.append(rest.pop(0))
        is_public = not submodule or ".".join(submodule) in PUBLIC_MODULES.get(library, "").split()
        used = ".".join([library, *submodule, *rest[:1]])
        if not is_public and not any(f"{listed}.".startswith(f"{used}.") for listed in GLOBAL + IN_SOME_RELEASES):
            unlisted.add(used)
    return unlisted


def test_every_submodule_that_the_source_uses_is_public_or_has_its_internals_listed():
    assert {path: names for path, tree in TREES.items() if (names := unlisted_internals(tree))} == {}


@pytest.mark.parametrize(
    ("source", "unlisted"),
    [
        ("import torch.fx.passes", {"torch.fx.passes"}),
        ("from torch.distributed import algorithms", {"torch.distributed.algorithms"}),
        ("from hydra.core.plugins import Plugins, SearchPathPlugin", {"hydra.core.plugins.SearchPathPlugin"}),
        ("import torch as t; t.nn.modules.utils.consume()", {"torch.nn.modules.utils.consume"}),
        ("import os.path; from torch import nn; nn.functional.relu(x).sum()", set()),
    ],
)
def test_an_unlisted_internal_is_found(source, unlisted):
    assert unlisted_internals(ast.parse(source)) == unlisted


def test_the_source_still_uses_every_listed_name():
    words = {word for tree in TREES.values() for word in re.findall(r"\w+", ast.unparse(tree))}
    listed = [*GLOBAL, *IN_SOME_RELEASES, *ATTRIBUTES, *NOT_PRIVATE]
    assert [name for name in listed if name.rpartition(".")[2] not in words] == []


@pytest.mark.parametrize("name", GLOBAL)
def test_a_private_name_exists(name):
    owner, _, last = name.rpartition(".")
    assert hasattr(pkgutil.resolve_name(owner.replace("torch.ops.", "torch:ops.")), last)


def test_an_optimizers_private_names_exist():
    assert set(OF_AN_OPTIMIZER) <= set(vars(torch.optim.SGD(toys.Lm().parameters())))


def test_a_metrics_private_names_exist():
    assert set(OF_A_METRIC) <= set(vars(torchmetrics.SumMetric()))


def test_the_private_names_of_a_model_from_transformers_exist():
    assert not hasattr(tiny.language_model(), "_weight_conversions")
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    assert all(hasattr(model, name) for name in OF_A_TRANSFORMERS_MODEL)


def test_a_modules_private_names_exist():
    assert set(OF_A_MODULE) <= set(vars(toys.Lm()))


def test_the_internals_of_hydras_objects_exist():
    with initialize_config_module("hydra.conf", version_base=None):
        loader = GlobalHydra.instance().config_loader()
        defaults = loader.compute_defaults_list(None, [], RunMode.RUN)
        loaded = loader.repository.load_config("hydra/config")
    holders = {"loader": loader, "repository": loader.repository, "defaults list": defaults, "loaded config": loaded}
    holders |= {"default": defaults.defaults[0], "group default": loaded.defaults_list[0]}
    holders["override"] = OverridesParser.create().parse_override("key=1")
    assert missing_from(holders, OF_HYDRA) == []


def test_a_tile_of_pillow_has_the_raw_mode_as_its_fourth_item():
    file = io.BytesIO()
    Image.new("I;16", (2, 2)).save(file, "PNG")
    assert Image.open(file).tile[0][3] == "I;16B"
