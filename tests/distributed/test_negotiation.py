"""Negotiations give the right values however the ranks lie on machines, and send one delegate of each to the store."""

import collections
import dataclasses
import random

import pytest

from harness.distributed import environment
from harness.distributed.launch import rank
from harness.distributed.store import StoreClient
from harness.distributed.world import current_world
from tests.running import on_ranks


@pytest.mark.parametrize("machines", ["aaaa", "aabb", "abab", "aaab", "abcd"])
def test_all_ranks_get_the_same_values_and_only_delegates_go_to_the_store(machines, monkeypatch):
    connect = rank._connect_machine

    def on_these_machines(spec, store):
        monkeypatch.setattr(environment, "machine_id", lambda: machines[spec.rank])
        return connect(dataclasses.replace(spec, local_size=machines.count(machines[spec.rank])), store)

    def run():
        world, generator, requests = current_world(), random.Random(0), collections.Counter()
        for _ in range(50):
            values = [generator.choice([0] * 8 + [1, 2]) for _ in machines]
            assert world.negotiate("negotiate", values[world.rank], usual=0) == list(dict.fromkeys(values))
        count = StoreClient.count
        monkeypatch.setattr(StoreClient, "count", lambda *given: requests.update("n") or count(*given))
        for _ in range(10):
            assert world.negotiate("negotiate", 0, usual=0) == [0]
        return requests["n"], world.store._store.num_keys()

    monkeypatch.setattr(rank, "_connect_machine", on_these_machines)
    requests, keys = zip(*on_ranks(4, run), strict=True)
    is_delegate = [machines.index(name) == number and machines != "aaaa" for number, name in enumerate(machines)]
    assert list(requests) == [10 * delegate for delegate in is_delegate] and max(keys) < 70
