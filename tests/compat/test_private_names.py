"""Every private name of a library that the harness uses. A failure here says which one moved, or is not listed."""

import ast
import pkgutil

import pytest
import torch
import torchmetrics
import transformers

from harness import Trainer
from harness.training.trainer import parts_of
from tests import toys
from tests.published import tiny
from tests.running import ENGINES, on_ranks
from tests.test_layout import SOURCES

ENGINE_FILES = [f"harness.engines.on_demand.{name}" for name in ("ddp", "fairscale", "fsdp1", "fsdp2")]
# Names that can be looked up from their module.
GLOBAL = [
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
    "torch._subclasses.fake_tensor.FakeTensorMode",
    "torch._C._disabled_torch_function_impl",
    "torch.Tensor._make_wrapper_subclass",
    "torch.UntypedStorage._cdata",
    "torch._C._distributed_c10d._dump_nccl_trace",
    "torch._C._distributed_c10d._dump_nccl_trace_json",
    "torch.ops.aten._has_compatible_shallow_copy_type",
    "torch.ops.aten.add.Tensor._schema",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
    "torch.ops.aten._adaptive_avg_pool2d_backward",
    "torch.ops.aten._adaptive_avg_pool3d_backward",
    "torch.nn.modules.batchnorm._NormBase",
    "torch.nn.modules.module._global_forward_hooks",
    "torch.nn.modules.module._global_forward_pre_hooks",
    "torch.nn.modules.batchnorm._BatchNorm",
    "torch.utils._pytree.tree_map_only",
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
    "torch.distributed.fsdp._common_utils.HandleTrainingState",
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
OF_A_MODULE += ["_forward_hooks", "_backward_hooks", "_backward_pre_hooks"]
OF_A_MODULE += ["_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"]
NOT_PRIVATE = ["_exit", "_asdict", "_fields", "_replace"]  # of os and of named tuples
WHILE_IT_RUNS = [
    "_saved_grad_shard",
    "_unsharded_param",
    "_mp_shard",
]  # on engines' parameters; no step would run without them

FSDP1 = {
    "handle": ["_all_gather_flat_param", "_training_state", "_skip_writeback_check"],
    "flat": [
        *("_shard_param_infos", "_local_shard", "_params", "_cpu_grad", "_numels_with_padding", "_is_padding_mask"),
        "_full_param_padded",
    ],
    "root": [
        *("_gradient_predivide_factor", "_gradient_postdivide_factor"),
        *("_all_handles", "_handle", "_device_handle"),
        *("_unshard_stream", "_pre_unshard_stream", "_post_backward_stream"),
    ],
}
FSDP2 = {
    "shard": ["_local_tensor"],
    "root": ["_get_fsdp_state"],
    "state": ["_lazy_init", "_fsdp_param_group", "_comm_ctx", "_device_handle", "_root_post_backward_final_callback"],
    "group": ["_prefetch_unshard"],
}
FAIRSCALE = {
    "wrapper": [
        *("_lazy_init", "_free_full_params", "_use_fp32_param_shard", "_rebuild_full_params", "_post_backward_hook"),
        *("_cast_fp32_param_shards_to_fp16", "_free_fp16_param_shard", "_wait_for_previous_optim_step"),
    ],
    "root": ["_streams", "_reducer"],
    "flat": ["_fp32_shard", "_fp16_shard", "_full_param_padded", "_cpu_grad", "_orig_size", "_is_sharded"],
}


@pytest.mark.parametrize("engine", ["fsdp1-flat", "fairscale-flat", "fsdp2"])
def test_private_names_are_where_they_were(engine):
    def missing():
        root = parts_of(Trainer(toys.Lm, engine=ENGINES[engine] | {"cpu_offload": True})).engine.root
        if engine == "fsdp2":
            state = root._get_fsdp_state()
            holders, names = {"shard": next(root.parameters()), "state": state, "group": state._fsdp_param_group}, FSDP2
        elif engine == "fsdp1-flat":
            holders, names = {"handle": root._handle, "flat": root._handle.flat_param}, FSDP1
        else:
            holders, names = {"wrapper": type(root).__base__, "flat": root.params[0]}, FAIRSCALE
        holders["root"] = root
        return [name for key, holder in holders.items() for name in names[key] if not hasattr(holder, name)]

    assert on_ranks(2, missing)[0] == []


def private_names(tree):
    """Those that a module imports, or takes from any object but its own."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            words = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            words = ".".join([getattr(node, "module", ""), *(it.name for it in node.names)]).split(".")
        else:
            continue
        yield from (word for word in words if word.startswith("_") and not word.endswith("__"))


def own_names(tree):
    """The methods that a module defines, and the attributes that they set."""
    stored = (it for it in ast.walk(tree) if isinstance(it, ast.Attribute) and isinstance(it.ctx, ast.Store))
    attributes = {it.attr for it in stored if ast.unparse(it.value) == "self"}
    return attributes | {it.name for it in ast.walk(tree) if isinstance(it, ast.FunctionDef)}


def test_private_names_are_listed_and_kept_to_compat_and_the_engines():
    listed = {word for name in GLOBAL for word in name.split(".")} | {
        *OF_A_MODULE,
        *OF_AN_OPTIMIZER,
        *OF_A_METRIC,
        *OF_A_TRANSFORMERS_MODEL,
        *WHILE_IT_RUNS,
    }
    listed |= {name for names in (*FSDP1.values(), *FSDP2.values(), *FAIRSCALE.values()) for name in names}
    for module, tree in SOURCES.items():
        allowed = listed if module.startswith("harness.compat.") or module in ENGINE_FILES else set()
        assert set(private_names(tree)) - own_names(tree) - allowed - set(NOT_PRIVATE) == set(), module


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
