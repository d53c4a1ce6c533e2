"""Small models with the habits of research code, written as for plain PyTorch. Each maps tokens to logits."""

import dataclasses
import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

WIDTH = 7


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 13), nn.Linear(13, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """The base of the models here. The task adds `extra` to the loss."""

    block = Block
    extra = 0.0

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, WIDTH)
        self.blocks = nn.ModuleList(self.block() for _ in range(3))
        self.head = nn.Linear(WIDTH, 11)

    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, tokens):
        self.tokens = tokens
        return self.head(self.body(self.embed(tokens)))


class Task:
    def loss(self, model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits.flatten(0, 1).float(), (batch[0].flatten() * 3 + 1) % 11) + model.extra


# The model stays the user's model.


class AsksForTheClass(Net):
    def __init__(self):
        super().__init__()
        self.again = [self.blocks[1]]

    def body(self, x):
        for block in self.blocks:
            x = block(x) if isinstance(block, Block) and type(block).__name__ == "Block" else -x
        return self.again[0](x) if self.again[0] is self.blocks[1] else x


class Penalised(Net):
    def body(self, x):
        first = next(self.parameters())
        assert first.device == x.device and first.shape == (11, WIDTH)
        self.extra = 0.01 * sum(
            weight.float().square().sum() for name, weight in self.named_parameters() if "bias" not in name
        )
        return super().body(x)


class KeepsAList(Net):
    def __init__(self):
        super().__init__()
        self.held = [self.blocks[0].up.weight, self.head.bias]
        self.strength = {self.held[0]: 0.1, self.held[1]: 0.2}
        self.held[0].sign_of_penalty = -1

    def body(self, x):
        self.extra = sum(
            self.strength[weight] * getattr(weight, "sign_of_penalty", 1) * weight.abs().sum() for weight in self.held
        )
        return super().body(x)


class Hooked(Net):
    """The clamp and the division are not linear, so they must see the whole batch's gradient."""

    def __init__(self):
        super().__init__()
        self.blocks[0].up.weight.register_hook(lambda gradient: gradient * (torch.arange(WIDTH) % 2).to(gradient))
        self.blocks[1].down.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        self.blocks[2].up.bias.register_hook(lambda gradient: gradient * 100).remove()
        self.head.weight.register_post_accumulate_grad_hook(self.normalise)
        self.head.bias.register_post_accumulate_grad_hook(self.step_at_once)
        self.embed.weight.register_post_accumulate_grad_hook(self.step_at_once)

    @staticmethod
    def step_at_once(parameter):
        parameter.data.sub_(0.05 * parameter.grad)
        parameter.grad = None

    @staticmethod
    def normalise(parameter):
        parameter.grad /= parameter.grad.norm() * parameter.norm()


class HooksInOrder(Net):
    """Backward reaches the head first. A hook on an activation sees each sample's own gradient."""

    def __init__(self):
        super().__init__()
        self.embed.weight.register_hook(lambda gradient: gradient * self.last_norm)
        self.head.weight.register_hook(lambda gradient: setattr(self, "last_norm", gradient.norm()))

    def body(self, x):
        x = super().body(x)
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return x


class Tagged(nn.Parameter):
    def doubled(self):
        return 2 * self


class OddParameters(Net):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.prompt, self.gate = nn.Parameter(torch.zeros(0, WIDTH)), Tagged(torch.tensor(0.3))

        def forward(self, x):
            return self.gate.doubled() * super().forward(torch.cat([self.prompt.expand(len(x), -1, -1), x], dim=1))


class Reparametrised(Net):
    class block(Block):
        def __init__(self):
            super().__init__()
            nn.utils.parametrizations.weight_norm(self.up)
            nn.utils.parametrizations.orthogonal(self.down, orthogonal_map="cayley")


# Parameters that are used elsewhere, or changed.


class UsesABlocksWeight(Net):
    def body(self, x):
        x = x + F.linear(x, self.blocks[2].up.weight)[..., :WIDTH]
        return super().body(x) @ (self.blocks[0].down.weight @ self.blocks[1].up.weight).T


class CallsForward(Net):
    def body(self, x):
        return self.blocks[2].down(self.blocks[2].up(self.blocks[1].forward(self.blocks[0].forward(x))))


class ReturnsAView(Net):
    class block(Block):
        def forward(self, x):
            self.last = self.down.bias[None]
            return super().forward(x), self.up.weight.T[:, :WIDTH], self.norm.bias

    def body(self, x):
        later = []
        for block in self.blocks:
            x, *views = block(x)
            later.append(views)
        for block, (matrix, bias) in zip(self.blocks, later, strict=True):
            x = x + 0.1 * x @ matrix + bias + block.last
        return x


class MadeViews(Net):
    """The constructor makes views of weights, which must follow the weights on the CPU."""

    def __init__(self):
        super().__init__()
        self.turned, self.rows = self.blocks[0].up.weight.T, [self.blocks[1].down.weight.data[:2]]
        self.register_buffer("shift", self.head.bias.detach()[:WIDTH])

    def body(self, x):
        self.rows[0].clamp_(-0.2, 0.2)
        return super().body(x + (x @ self.turned)[..., :WIDTH] + self.rows[0].sum() + self.shift)


class Clamps(Net):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(2.0))

        def forward(self, x):
            self.scale.data.clamp_(0, 0.75)
            with torch.no_grad():
                self.up.weight.clamp_(-0.25, 0.25)
            return super().forward(x) * self.scale

    def body(self, x):
        self.head.weight.data = self.head.weight.data.renorm(2, 0, 0.5)
        return super().body(x)


class ShrinksInValidation(Net):
    def body(self, x):
        if not self.training:
            self.blocks[1].up.weight.mul_(0.5)
        return super().body(x)


class LimitsRows(Net):
    def __init__(self):
        super().__init__()
        self.pairs = nn.Embedding(121, WIDTH, max_norm=1.0)
        self.table = nn.Parameter(torch.randn(121, WIDTH))

    def body(self, x):
        pairs = self.tokens * 11 + self.tokens.roll(1, 1)
        return super().body(x + self.pairs(pairs) + F.embedding(pairs, self.table, max_norm=0.5))


class MomentumTeacher(Net):
    def __init__(self):
        super().__init__()
        self.teacher = nn.ModuleList(Block() for _ in range(3)).requires_grad_(False)

    def body(self, x):
        target = x.detach()
        with torch.no_grad():
            for own, other in zip(self.teacher.parameters(), self.blocks.parameters(), strict=True):
                own.data = own.data * 0.9 + other.data * 0.1
            for block in self.teacher:
                target = block(target)
        x = super().body(x)
        self.extra = F.mse_loss(x.float(), target.float())
        return x


class SwapsItsWeights(Net):
    """Uses rounded weights in the forward and restores the real ones for the update, as binary networks do."""

    class block(Block):
        def forward(self, x):
            real = self.up.weight.data
            self.up.weight.data = real.sign() * 0.25
            x = super().forward(x)
            self.up.weight.data = real
            return x


class MovesItsTeacherInOneCall(MomentumTeacher):
    def body(self, x):
        with torch.no_grad():
            torch._foreach_lerp_(list(self.teacher.parameters()), list(self.blocks.parameters()), 0.1)
        return super().body(x)


class KeepsItsStateDicts(Net):
    def __init__(self):
        super().__init__()
        self.teacher, self.states = Block().requires_grad_(False), None

    def body(self, x):
        if self.training:
            self.states = self.states or (self.teacher.state_dict(), self.blocks[0].state_dict())
            for name, tensor in self.states[0].items():
                tensor.lerp_(self.states[1][name], 0.3)
        return super().body(self.teacher(x))


class MergesForEvaluation(Net):
    """Like an adapter, changes one weight when the mode is set, and another in the first forward after that."""

    class block(Block):
        is_merged = False

        def train(self, mode=True):
            self.norm.bias.data += 0.25 * (self.training - mode)
            return super().train(mode)

        def forward(self, x):
            if self.is_merged == self.training:
                self.is_merged = not self.training
                self.down.bias.data += 0.5 if self.is_merged else -0.5
            return super().forward(x)


class CachesByVersion(Net):
    version = None

    def body(self, x):
        weight = self.blocks[1].norm.weight
        if self.version != weight._version:
            self.version, self.cached = weight._version, weight.detach().clone()
        return super().body(x * self.cached)


class LogsWithNumpy(Net):
    class block(Block):
        def forward(self, x):
            self.largest = float(self.up.weight.detach().cpu().numpy().max())
            return super().forward(x) * self.largest


class Thaws(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))
        self.blocks[0].requires_grad_(False)
        self.blocks[1].up.requires_grad_(False)

    def body(self, x):
        self.calls += self.training
        if self.calls == 2:
            self.blocks[:2].requires_grad_(True)
        if self.calls == 3:
            self.blocks[2].requires_grad_(False)
            self.head.bias.requires_grad = False
        return super().body(x)


# Ranks run different units.


class Experts(Net):
    """A sample goes to one expert, or to none. So some experts are unused on one rank, or in some step on all."""

    def body(self, x):
        out = x.clone()
        for number, block in enumerate(self.blocks):
            if (chosen := self.tokens[:, 0] % 7 == number).any():
                out[chosen] = block(x[chosen])
        return out


class CountsItsExperts(Experts):
    """Makes collective calls of its own, between units that not all ranks run."""

    def body(self, x):
        for _ in range(2):
            x, calls = super().body(x), x.new_ones(())
            if dist.is_initialized():
                dist.all_reduce(calls)
                calls /= dist.get_world_size()
            x = x * calls
        return x


class DropsLayers(Net):
    """Each sample has its own layers, in its own order, some of them twice."""

    def body(self, x):
        rows = []
        for row, tokens in zip(x, self.tokens.tolist(), strict=True):
            for number in (token for token in tokens if token < 3):
                row = self.blocks[number](row)
            rows.append(row)
        return torch.stack(rows)


class TrainsOnlyExperts(Experts):
    """On a rank that uses no expert, the loss has no gradient at all."""

    def __init__(self):
        super().__init__()
        self.embed.requires_grad_(False)
        self.head.requires_grad_(False)


# All of autograd works.


class Checkpoints(Net):
    def body(self, x):
        x = checkpoint(self.blocks[0], x, use_reentrant=False)
        x = checkpoint(lambda x: self.blocks[1].down(self.blocks[2].up(x)), x, use_reentrant=False)
        return checkpoint_sequential(list(self.blocks), 2, x, use_reentrant=False)


class CheckpointsReentrantly(Net):
    def body(self, x):
        for block in [*self.blocks, self.blocks[0]]:
            x = checkpoint(block, x, use_reentrant=True)
        return x


class FrozenInsideACheckpoint(Checkpoints):
    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.norm.requires_grad_(False)
            block.up.requires_grad_(False)


class OffloadsActivations(Net):
    class block(Block):
        def forward(self, x):
            with torch.autograd.graph.save_on_cpu():
                return super().forward(x)


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor


class ReturnsObjects(Net):
    """One result is in a dataclass, and another is left in an attribute."""

    class block(Block):
        def forward(self, x):
            result = Output(super().forward(x))
            self.balance = self.up(x).softmax(-1).square().mean()
            return result

    def body(self, x):
        for block in self.blocks:
            x = block(x).hidden
        self.extra = sum(block.balance for block in self.blocks)
        return x


class GradientPenalty(Net):
    def body(self, x):
        out = super().body(x)
        if self.training:
            (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
            self.extra = (slope.float().flatten(1).norm(dim=1) - 1).square().mean() * 0.01
        return out


class Adversarial(Net):
    def body(self, x):
        if self.training:
            (slope,) = torch.autograd.grad(super().body(x).square().sum(), x)
            x = x + 0.01 * slope.tanh()
        return super().body(x)


class CallsBackward(Net):
    """The first backward's gradients are dropped; the second's are part of the update."""

    def body(self, x):
        if self.training:
            probe = x.detach().requires_grad_()
            super().body(probe).square().sum().backward()
            self.zero_grad()
            super().body(probe.detach() + 0.01 * probe.grad.tanh()).square().mean().backward()
        return super().body(x)


class LearnsToLearn(Net):
    """An inner step for each sample, as in MAML."""

    def body(self, x):
        if not self.training:
            return super().body(x)
        block, rows = self.blocks[1], []
        weights = dict(block.named_parameters())
        for row in self.blocks[0](x):
            slopes = torch.autograd.grad(block(row).square().mean(), list(weights.values()), create_graph=True)
            adapted = {
                name: weight - 0.1 * slope for (name, weight), slope in zip(weights.items(), slopes, strict=True)
            }
            rows.append(torch.func.functional_call(block, adapted, row))
        return self.blocks[2](torch.stack(rows))


class UsesTorchFunc(Net):
    class block(Block):
        def forward(self, x):
            return super().forward(x) + 0.1 * torch.func.grad(lambda x: self.up(x).tanh().sum())(x)

    def body(self, x):
        with torch.inference_mode():
            guess = Block.forward(self.blocks[2], x)
        return torch.vmap(self.blocks[1])(self.blocks[0](x)) + guess.clone()


class Scripted(Net):
    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.up = torch.jit.script(block.up)


# State that changes in forward. A forward for each micro-batch changes it more often.


class Counts(Net):
    class block(Block):
        def __init__(self):
            super().__init__()
            nn.utils.parametrizations.spectral_norm(self.up)
            nn.utils.spectral_norm(self.down)
            self.decaying = nn.Parameter(torch.ones(WIDTH))
            self.register_buffer("calls", torch.tensor(0.0))
            self.seen, self.generator, self.level = [], random.Random(0), torch.zeros(())

        def forward(self, x):
            if self.training:
                self.calls += 1
                self.seen.append(len(x))
                x = x + self.generator.random() + float(self.level.add_(0.1))
                with torch.no_grad():
                    self.decaying.mul_(0.9)
            return (super().forward(x) * self.decaying).sin() * (1 + 0.1 * float(self.calls) + 0.1 * len(self.seen))


SAME_FOR_ANY_MICRO_BATCHES = [
    *(AsksForTheClass, Penalised, KeepsAList, Hooked, OddParameters, Reparametrised),
    *(UsesABlocksWeight, CallsForward, ReturnsAView, Clamps, ShrinksInValidation, LimitsRows, SwapsItsWeights),
    *(HooksInOrder, MergesForEvaluation, CachesByVersion, LogsWithNumpy),
    *(CountsItsExperts, Experts, DropsLayers, TrainsOnlyExperts),
    *(Checkpoints, CheckpointsReentrantly, FrozenInsideACheckpoint, OffloadsActivations, ReturnsObjects),
    *(GradientPenalty, Adversarial, CallsBackward, LearnsToLearn, UsesTorchFunc, Scripted),
]
ALL = [*SAME_FOR_ANY_MICRO_BATCHES, MovesItsTeacherInOneCall, KeepsItsStateDicts, Thaws, Counts]
ON_CPU_ONLY = [MadeViews]
