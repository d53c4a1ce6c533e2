"""The direct call of fused Adam's kernel, compared with the optimizer's own step."""

import functools
import random

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from harness.compat.fused_adam import try_step


def after_one_step(kind=torch.optim.AdamW, **settings):
    parameters = [torch.nn.Parameter(torch.full(shape, 0.5)) for shape in ((3, 5), (), (40,), (2, 2))]
    groups = [{"params": parameters[:3]}, {"params": parameters[3:], "weight_decay": 0.0, "betas": (0.5, 0.6)}]
    optimizer = kind(groups, **{"lr": 0.1, "weight_decay": 0.3, "fused": True} | settings)
    sum(param.square().sum() for param in parameters).backward()
    optimizer.step()
    optimizer.zero_grad()
    return parameters, optimizer


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("settings", [{}, {"maximize": True, "eps": 0.01}])
def test_it_gives_the_same_bits_while_the_groups_and_the_state_are_changed(kind, settings):
    (direct_params, direct), (reference_params, reference) = (
        after_one_step(kind, **settings),
        after_one_step(kind, **settings),
    )
    chance, generator = random.Random(0), torch.Generator().manual_seed(0)
    for step in range(20):
        for optimizer, parameters in ((direct, direct_params), (reference, reference_params)):
            optimizer.param_groups[0]["lr"] = 1 / (step + 2)
            optimizer.state[parameters[step % 4]]["exp_avg"] = torch.ones_like(parameters[step % 4])
            optimizer.found_inf = torch.tensor(float(step % 5 == 3)) if step > 9 else None
        for parameter in reference_params:
            parameter.grad = torch.randn(parameter.shape, generator=generator) if chance.random() < 0.7 else None
        assert try_step(
            direct, {id(a): b.grad for a, b in zip(direct_params, reference_params, strict=True) if b.grad is not None}
        )
        reference.step()
        torch.testing.assert_close(direct_params, reference_params, rtol=0, atol=0)
        torch.testing.assert_close(direct.state_dict()["state"], reference.state_dict()["state"], rtol=0, atol=0)


def test_it_changes_nothing_where_the_optimizers_own_step_would_do_more(monkeypatch):
    def is_left_alone(parameters, optimizer):
        before = [param.detach().clone() for param in parameters]
        has_stepped = try_step(optimizer, {id(param): torch.ones_like(param) for param in parameters})
        return not has_stepped and all(map(torch.equal, before, parameters))

    for settings in ({"amsgrad": True}, {"lr": torch.tensor(0.1)}, {"fused": False}):
        assert is_left_alone(*after_one_step(**settings))
    assert is_left_alone(*after_one_step(type("Mine", (torch.optim.AdamW,), {})))
    parameters, optimizer = after_one_step()
    for register in (
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
        optimizer.register_step_post_hook,
    ):
        with register(lambda *_: None):
            assert is_left_alone(parameters, optimizer)
    for holder in (torch.optim.AdamW, optimizer):
        with monkeypatch.context() as patch:
            patch.setattr(holder, "step", functools.wraps(holder.step)(lambda *_: None))
            assert is_left_alone(parameters, optimizer)
    parameters, optimizer = after_one_step()
    parameters[3].grad = torch.ones(2, 2)  # a tensor that the user has added, with a gradient of its own
    assert is_left_alone(parameters[:3], optimizer)
    assert not is_left_alone(parameters, optimizer)
    del optimizer.state[parameters[3]]
    assert is_left_alone(parameters, optimizer)
