from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from harness.distributed.cpu import shared_memory
from tests.running import on_ranks


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_shared_memory_and_sends_give_torchs_result_and_the_same_bits(ranks, monkeypatch):
    def run():
        torch.manual_seed(dist.get_rank())
        sums = []
        for count, dtype in ((1, torch.float32), (37, torch.bfloat16), (500, torch.float32)):
            full, output = torch.randn(ranks * count).to(dtype), torch.empty(count, dtype=dtype)
            pieces = [torch.empty(count, dtype=dtype) for _ in range(ranks)]
            shared_memory.reduce_scatter(output, full)
            dist.all_reduce(total := full.float().clone())
            torch.testing.assert_close(
                output.float(), total.view(ranks, -1)[dist.get_rank()], rtol=0, atol=8 * torch.finfo(dtype).eps
            )
            shared_memory.all_gather(full, output)
            dist.all_gather(pieces, output)
            assert torch.equal(full, torch.cat(pieces))
            sums.append(full.tolist())
        return sums, shared_memory._mailbox(dist.group.WORLD) is not None

    monkeypatch.setattr(shared_memory, "_SLOT_BYTES", 256)  # so that it takes many turns
    monkeypatch.setattr(shared_memory, "_SHARED_FOLDER", Path.cwd())
    sums, shared = on_ranks(ranks, run)[0]
    assert shared == (ranks > 1) and not list(Path.cwd().glob("fsdp-harness-*"))
    monkeypatch.setattr(shared_memory, "_SHARED_FOLDER", Path("nowhere"))
    assert on_ranks(ranks, run)[0] == (sums, False)
