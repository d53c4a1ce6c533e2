"""`init.optimizer_state`: a run that another script began goes on as that script would have."""

import itertools
from functools import partial
from pathlib import Path

import pytest
import timm.optim
import torch
import torch.distributed as dist
from fairscale.nn import FullyShardedDataParallel
from torch import nn

from harness.engines.on_demand import fairscale_patches
from tests import reference, toys
from tests.optim import recipes
from tests.optim.recipes import BATCH, Net, assert_matches, plain_loop, refusal_of
from tests.running import on_ranks

BEFORE, STEPS = 4, 6  # the script stops at the end of an epoch, where a new run's data starts
ADAFACTOR = partial(timm.optim.Adafactor, lr=0.01, betas=(0.9, 0))
EVEN_DECAY = [{"match": "*", "weight_decay": 0.1}]


def unnamed(groups):
    return [group | {"params": [param for _, param in group["params"]]} for group in groups]


def by_block(model):
    """Two of its groups have the same shapes, so only their rates tell them apart."""
    rest = [param for name, param in model.named_parameters() if not name.startswith("blocks")]
    blocks = [
        {"params": list(block.parameters()), "lr": lr} for block, lr in zip(model.blocks, (0.002, 0.005), strict=True)
    ]
    return reference.adamw([{"params": rest}, *reversed(blocks)])


BY_BLOCK = [{"match": f"blocks.{number}", "lr": lr, "weight_decay": 0.1} for number, lr in enumerate((0.002, 0.005))]
# How a script builds its optimizer, and the equivalent optimizer and `param_groups` for the Trainer.
SCRIPTS = {
    "one-group": (lambda model: reference.adamw(model.parameters()), reference.adamw, EVEN_DECAY),
    "named": (lambda model: reference.adamw(recipes.usual_groups(model)), reference.adamw, []),
    "decay-groups": (lambda model: reference.adamw(unnamed(recipes.usual_groups(model))), reference.adamw, []),
    "by-block": (by_block, reference.adamw, BY_BLOCK + EVEN_DECAY),
    "momentum": (lambda model: reference.sgd(model.parameters()), reference.sgd, EVEN_DECAY),
    "factored": (lambda model: ADAFACTOR(model.parameters()), ADAFACTOR, []),
}


def plain_script(name):
    model = reference.fresh(Net)
    plain_loop(model, BEFORE, optimizer := SCRIPTS[name][0](model))
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 1}, f"{name}.pt")
    dist.barrier()
    return plain_loop(model, STEPS, optimizer, start=BEFORE)


def continued(engine, weights, state, optimizer=reference.adamw, groups=EVEN_DECAY, **settings):
    init = {"weights": weights, "optimizer_state": state}
    return recipes.run(engine, optimizer, STEPS - BEFORE, init=init, param_groups=groups, **settings)


def a_plain_script_goes_on(name):
    expected = plain_script(name)
    for engine in ("fsdp1-flat", "ddp"):
        assert_matches(continued(engine, f"{name}.pt", f"{name}.pt", *SCRIPTS[name][1:]), expected)


class Forwarding(torch.optim.AdamW):
    def __init__(self, params, **settings):
        super().__init__(params, **settings)


def the_runs_settings_hold_in_a_subclass_too():
    plain_script("one-group")
    plain, forwarding = (
        continued("ddp", "one-group.pt", "one-group.pt", partial(kind, lr=0.01, betas=(0.5, 0.6)))
        for kind in (torch.optim.AdamW, Forwarding)
    )
    torch.testing.assert_close(forwarding, plain)


def fairscale_script(device="cpu", copies=True):
    """Every rank takes the whole batch, so the mean of their gradients is one process's."""
    fairscale_patches.install((device := torch.device(device)).type)
    for flatten in (True, False):
        model, options = reference.fresh(Net).to(device), {"flatten_parameters": flatten, "compute_device": device}
        model.blocks = nn.ModuleList(FullyShardedDataParallel(block, **options) for block in model.blocks)
        model = FullyShardedDataParallel(model, **options)
        optimizer = reference.adamw(model.parameters())
        for samples in itertools.islice(reference.in_order(toys.Tokens(), BATCH), BEFORE):
            reference.mean_loss(model, [(x.to(device), y.to(device)) for x, y in samples]).backward()
            optimizer.step()
            optimizer.zero_grad()
        weights, state = (
            {"weights": model.local_state_dict(), "meta": model.local_metadata_dict()},
            optimizer.state_dict(),
        )
        for folder, content in (("both", weights | {"optimizer": state}), ("weights", weights), ("states", state)):
            Path(f"{folder}-{flatten}").mkdir(exist_ok=True)
            torch.save(content, f"{folder}-{flatten}/rank-{dist.get_rank()}.pt")
        with pytest.MonkeyPatch.context() as patch:
            if copies and device.type == "cpu":  # fairscale counts on the copy that a GPU makes here
                patch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)
            if flatten and (gathered := model.gather_full_optim_state_dict(optimizer)):
                torch.save(gathered, "gathered.pt" if copies else "overwritten.pt")
    dist.barrier()


def fairscales_run_goes_on(weights, state):
    model = reference.fresh(Net)
    expected = plain_loop(model, STEPS, reference.adamw(model.parameters()))
    assert_matches(continued("fsdp2", weights, state), expected)


def a_harness_checkpoint_gives_its_state():
    recipes.train_to(job := recipes.trainer("fairscale", ADAFACTOR), BEFORE)
    path = str(job.save("saved"))
    assert_matches(continued("fsdp2", path, path, ADAFACTOR, []), recipes.plain(ADAFACTOR, STEPS))


def mistakes_are_named():
    def fails(state, *arguments, **settings):
        return refusal_of(lambda: continued("fsdp2", "start.safetensors", state, *arguments, **settings))

    for name in ("by-block", "momentum"):
        plain_script(name)
    assert "more than one way" in fails("by-block.pt")
    assert "the state of another optimizer than AdamW" in fails("momentum.pt")
    assert "overwrites one with the next" in fails("overwritten.pt")
    assert "found no torch file" in fails("nothing.pt")
    assert "holds no optimizer state" in fails("weights-True")
    assert "every rank" in fails("both-True/rank-0.pt")
    assert "name those of the weights in init.weights" in fails("states-False")
    assert "name all of them" in fails("states-True/rank-1.pt")


CASES = {name: partial(a_plain_script_goes_on, name) for name in SCRIPTS}
CASES |= {"gathered": partial(fairscales_run_goes_on, "weights-True", "gathered.pt")}
for flat in (True, False):
    CASES[f"shards-flat-{flat}"] = partial(fairscales_run_goes_on, f"both-{flat}", f"both-{flat}")
    CASES[f"own-files-flat-{flat}"] = partial(fairscales_run_goes_on, f"weights-{flat}", f"states-{flat}/rank-*.pt")
CASES |= {"subclass": the_runs_settings_hold_in_a_subclass_too}
CASES |= {"harness-checkpoint": a_harness_checkpoint_gives_its_state, "mistakes": mistakes_are_named}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("cases"))
        on_ranks(3, lambda: [fairscale_script(copies=copies) for copies in (False, True)])
    return recipes.run_cases(CASES, folder)


@pytest.mark.parametrize("name", CASES)
def test_case(failures, name):
    assert not failures[name], failures[name]
