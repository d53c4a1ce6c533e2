import os
import random
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from harness.distributed.cpu import local_pipes
from harness.distributed.world import current_world
from tests.running import on_ranks


def messages(rank):
    generator = random.Random(rank)
    return [generator.randbytes(generator.choice([0, 1, 300, local_pipes.MAX_BYTES])) for _ in range(200)]


def test_every_rank_gets_all_messages_in_order_and_no_file_is_left(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    found = on_ranks(3, lambda: list(map(current_world().pipes.exchange, messages(dist.get_rank()))))
    assert found == [list(map(list, zip(*map(messages, range(3)), strict=True)))] * 3
    assert not list(Path.cwd().glob("fsdp-harness-*/0-1"))


def test_an_exchange_that_has_begun_keeps_its_messages_when_another_one_follows():
    def exchanges():
        pipes, message = current_world().pipes, bytes([dist.get_rank()])
        first = pipes.begin(message)
        return pipes.exchange(message * 2), first

    assert on_ranks(3, exchanges) == [([b"\0\0", b"\1\1", b"\2\2"], [b"\0", b"\1", b"\2"])] * 3


@pytest.mark.parametrize("has_pipes", [True, False])
def test_sums_and_negotiations_are_the_same_where_no_pipe_can_be_made(has_pipes, monkeypatch):
    def refuse(*_):
        raise PermissionError

    def run():
        world, sums = current_world(), []
        for shape in ((), (0,), (2, 3), (5000,)):
            world.all_reduce_(values := torch.full(shape, world.rank + 1.0))
            sums.append(torch.equal(values, torch.full(shape, 6.0)))
        proposals = ["usual", "odd" if world.rank == 1 else "usual", "usual", "usual", world.rank]
        return (
            world.pipes is not None,
            sums,
            [set(world.negotiate("negotiate", value, usual="usual")) for value in proposals],
        )

    if not has_pipes:
        monkeypatch.setattr(os, "mkfifo", refuse)
    distinct = [{"usual"}, {"usual", "odd"}, {"usual"}, {"usual"}, {0, 1, 2}]
    assert on_ranks(3, run) == [(has_pipes, [True] * 4, distinct)] * 3
