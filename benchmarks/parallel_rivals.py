"""Hand-written loops with tensor, context or expert parallelism on 2 ranks.

Each uses `fully_shard` with the harness's collectives for CPU ranks, and fused AdamW. None has guards, metrics or
files.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers.modeling_utils
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from harness.engines import collectives

BATCH, LENGTH, VOCABULARY = 2, 512, 8192  # of a micro-batch
_SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 6, "vocab_size": VOCABULARY}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


def published(kind: str, **sizes: Any) -> Any:
    """A small Llama, or a small Qwen3-MoE for the kind "mixture"."""
    kind, own = ("qwen3_moe", _EXPERTS) if kind == "mixture" else (kind, {})
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **_SIZES | own | sizes)
    )


def _split_layers(model: Any, mesh: Any) -> None:
    styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    plan = {name: styles[style]() for name, style in model.tp_plan.items() if style in styles}
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    parallelize_module(model, mesh, plan)


def _exchange(tensor: Tensor, scatter: int, gather: int) -> Tensor:
    pieces = all_to_all_single_autograd(torch.stack(tensor.chunk(2, scatter)), None, None, dist.group.WORLD)
    return torch.cat(pieces.unbind(), gather)


def _ulysses(module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any) -> Any:
    output, _ = sdpa_attention_forward(
        module, *(_exchange(part, 1, 2) for part in (query, key, value)), None, **options
    )
    return _exchange(output, 1, 2), None


def _dispatch(experts: Any, forward: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=2 * experts.num_experts)
    dist.all_to_all_single(arrived := torch.empty_like(counts), counts)
    sent, received = counts.view(2, -1).sum(1).tolist(), arrived.view(2, -1).sum(1).tolist()
    tokens = all_to_all_single_autograd(hidden[order // chosen.shape[1]], received, sent, dist.group.WORLD)
    numbers = torch.arange(experts.num_experts).repeat(2).repeat_interleave(arrived)[:, None]
    results = forward(tokens, numbers, weights.new_ones(numbers.shape))
    results = all_to_all_single_autograd(results, sent, received, dist.group.WORLD)[order.argsort()]
    return (results.view(*chosen.shape, -1) * weights[..., None]).sum(1)


def train(parallelism: str, kind: str) -> None:
    """Train for ever, with the `parallelism` "tp", "cp" or "ep"."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, rank = published(kind), dist.get_rank()
    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("alone", "both"))
    if parallelism == "tp":
        _split_layers(model, mesh["both"])
    elif parallelism == "cp":
        transformers.AttentionInterface.register("ulysses", _ulysses)
        model.set_attn_implementation("ulysses")
    for layer in model.model.layers if parallelism == "ep" else []:
        experts = layer.mlp.experts
        for name, weight in list(experts.named_parameters()):
            setattr(experts, name, nn.Parameter(weight.detach().chunk(2)[rank].clone()))
        experts.num_experts //= 2
        experts.forward = partial(_dispatch, experts, experts.forward)
        fully_shard(experts, mesh=mesh["alone"])
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["alone" if parallelism == "tp" else "both"])
    for module in model.modules():
        if isinstance(module, FSDPModule):
            collectives.use_cpu_collectives(module)
            module.set_force_sum_reduction_for_comms(parallelism != "tp")
    by_mesh: dict[Any, list[Tensor]] = {}
    for weight in model.parameters():
        by_mesh.setdefault(weight.device_mesh, []).append(weight)
    optimizer = torch.optim.AdamW([{"params": weights} for weights in by_mesh.values()], fused=True)
    torch.manual_seed(rank if parallelism == "ep" else 0)
    own = slice(rank * LENGTH // 2, (rank + 1) * LENGTH // 2) if parallelism == "cp" else slice(None)
    while True:
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1))
        logits = model(tokens[:, :-1][:, own], position_ids=torch.arange(LENGTH)[None, own]).logits
        with loss_parallel() if parallelism == "tp" else nullcontext():
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:][:, own].flatten())
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
