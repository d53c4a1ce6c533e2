"""The private names of torch and fairscale that the engines use. A failure here says which one moved."""

import pytest

from harness import Trainer
from harness.training.trainer import parts_of
from tests import toys
from tests.running import ENGINES, on_ranks

FSDP1 = {
    "handle": [
        "_all_gather_flat_param",
        "_use_sharded_views",
        "_free_unsharded_flat_param",
        "needs_unshard",
        "uses_sharded_strategy",
    ],
    "flat": ["_param_infos", "_shard_param_infos", "_local_shard", "_params", "_cpu_grad"],
}
FAIRSCALE = {
    "wrapper": [
        *("_lazy_init", "_free_full_params", "_use_fp32_param_shard", "_cast_buffers", "_rebuild_full_params"),
        *("_register_post_backward_hooks", "_post_backward_hook", "_wait_for_post_backward"),
        *("_cast_fp32_param_shards_to_fp16", "_free_fp16_param_shard"),
    ],
    "flat": ["_param_infos", "_fp32_shard", "_fp16_shard", "_full_param_padded", "_cpu_grad"],
}


@pytest.mark.parametrize("engine", ["fsdp1-flat", "fairscale-flat", "fsdp2"])
def test_private_names_are_where_they_were(engine):
    def missing():
        root = parts_of(Trainer(toys.Lm, engine=ENGINES[engine] | {"cpu_offload": True})).engine.root
        if engine == "fsdp2":
            holders, names = {"shard": next(root.parameters())}, {"shard": ["_local_tensor"]}
        elif engine == "fsdp1-flat":
            holders, names = {"handle": root._all_handles[0], "flat": root._all_handles[0].flat_param}, FSDP1
        else:
            holders, names = {"wrapper": type(root).__base__, "flat": root.params[0]}, FAIRSCALE
        return [name for key, holder in holders.items() for name in names[key] if not hasattr(holder, name)]

    assert on_ranks(2, missing)[0] == []
