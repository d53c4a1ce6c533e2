"""Divides a sequence's tokens among ranks while a transformer's blocks run.

The first block keeps only this rank's tokens, and the last block gathers all tokens again. So the model builds its
masks and positions from the whole sequence, as it always does. The tokens are divided first among the context-parallel
ranks, and each part is then divided among the tensor-parallel ranks. That second division is known as sequence
parallelism.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from harness import seeding
from harness.compat.torch_names import tree_map_only
from harness.errors import Refusal
from harness.parallel.forwards import Forward, with_hidden, wrap_forward
from harness.parallel.groups import Group, Groups


class RandomStreams:
    """Switches torch's random generators between a shared stream and a stream that only this `rank` uses.

    The ranks of a tensor- or context-parallel group must draw the same dropout mask for a tensor that each of them has
    whole. They must draw different masks for a tensor of which each has a part. A rank's own stream is seeded from the
    shared stream, so a checkpoint needs to save only the shared stream.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        # While the rank's own stream is in use, closing this stack restores the shared stream.
        self._shared: ExitStack | None = None

    @torch.compiler.disable
    def use_own(self, device: torch.device) -> None:
        """Draw from this rank's own stream from now on, on the CPU and on `device`."""
        if self._shared is None:
            seed = seeding.derive(int(torch.randint(2**62, ())), self._rank)
            self._shared = ExitStack()
            self._shared.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.manual_seed(seed)

    @torch.compiler.disable
    def use_shared(self) -> None:
        """Go back to the shared stream."""
        shared, self._shared = self._shared, None
        if shared is not None:
            shared.close()


class SequenceSplit:
    """Divides the tokens among the ranks, and tells the split layers how the tokens are divided while a block runs.

    Args:
        groups: This rank's groups.
        uses_tp: Whether the tensor-parallel ranks divide the tokens too.
        streams: The random streams, or None if nothing is drawn, as on fake tensors.

    Attributes:
        cp, tp: The two groups that divide the tokens. Either may be a single rank.
        length: The length of the whole sequence while a block runs on a part of it, and otherwise 0.
        last_length: The length of the sequence in the latest forward if its tokens were divided, and otherwise 0.
        is_off: Whether every rank keeps all tokens, and each split layer takes and returns whole tensors.
            `diagnostics/parallel_checks.py` sets this flag to compute a reference result.
    """

    def __init__(self, groups: Groups, uses_tp: bool, streams: RandomStreams | None) -> None:
        self.cp, self.tp = groups.cp, groups.tp if uses_tp else Group()
        self._groups, self.streams = groups, streams
        self._names = [name for name, group in (("cp", self.cp), ("tp", self.tp)) if group.size > 1]
        self.length = self.last_length = 0
        self.is_off = False
        self._refuses_backward = False

    @contextmanager
    def refusing_backward(self) -> Iterator[None]:
        """Inside the block, refuse a backward through divided blocks. Run the user's loss inside it.

        Each rank's backward gives only its term of a gradient. The engine adds up the terms for the parameters, but a
        gradient that the loss takes for its own use would be wrong.
        """
        self._refuses_backward = True
        try:
            yield
        finally:
            self._refuses_backward = False

    @property
    def tp_length(self) -> int:
        """The number of tokens that the tensor-parallel ranks divide in the running block, or 0 if they divide none."""
        return self.cp.span(self.length)[1] if self.tp.size > 1 else 0

    def wrap_blocks(self, blocks: list[nn.Module], attention: Callable[[], AbstractContextManager[Any]]) -> None:
        """Make the `blocks` run on this rank's tokens, each inside the context that `attention` returns."""
        for block in blocks:
            names = list(inspect.signature(type(block).forward).parameters)[1:]
            ends = block is blocks[0], block is blocks[-1]
            wrap_forward(block, self._run_block, block, names, ends, attention)

    def join_recorded(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Call `forward` with `args` and `kwargs`. It is the `forward` of a transformers model without its head.

        transformers records the routers' logits and the hidden states in each block, where a rank has only some tokens.
        This method gathers all tokens of those records. A load-balancing loss needs the logits, and the user may have
        asked for the hidden states.
        """
        if kwargs.get("return_dict") is False:
            return self.join_recorded(forward, *args, **kwargs | {"return_dict": True}).to_tuple()
        output = forward(*args, **kwargs)
        if not (length := self.last_length):
            return output
        if routers := getattr(output, "router_logits", None):
            own = self.tp.span(self.cp.span(length)[1])[1]
            output.router_logits = tuple(
                self._join(logits.reshape(-1, own, logits.shape[-1]), length).flatten(0, 1) for logits in routers
            )
        if states := getattr(output, "hidden_states", None):
            output.hidden_states = tuple(map(self.whole, states))
        return output

    def whole(self, hidden: Tensor) -> Tensor:
        """Collective. Return all tokens of the `hidden` states between two blocks, as a plain tensor."""
        tokens, length = self._groups.unpack(hidden)
        return self._join(tokens, length) if length else tokens

    def _run_block(
        self,
        block: nn.Module,
        names: list[str],
        ends: tuple[bool, bool],
        attention: Callable[[], AbstractContextManager[Any]],
        forward: Forward,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run a block on this rank's tokens.

        `names` are the names of the arguments of the block's `forward`. `ends` says whether the block is the first one,
        and whether it is the last one.
        """
        given = args[0] if args else kwargs["hidden_states"]
        hidden, length = self._groups.unpack(given)
        if ends[0]:
            length = self.last_length = given.shape[1] if self._can_divide(given, [*args, *kwargs.values()]) else 0
            hidden = self.tp.chunk(self.cp.chunk(given, 1), 1).clone() if length else given
        if not length:
            return forward(*args, **kwargs)
        # Rotary embeddings are applied before attention's all-to-all, when a rank has only its own tokens. So the rank
        # needs only its own part of the rotary tables.
        if self.cp.size > 1 and "position_embeddings" in names:
            args, kwargs = (), dict(zip(names, args, strict=False)) | kwargs
            rotary = kwargs.get("position_embeddings")
            kwargs["position_embeddings"] = tree_map_only(Tensor, lambda table: self.cp.chunk(table, -2), rotary)
        args, kwargs = with_hidden(args, kwargs, lambda _: hidden)
        self.length = length
        try:
            if block.training and self.streams:
                self.streams.use_own(hidden.device)
            with attention() if self.cp.size > 1 else nullcontext():
                output = forward(*args, **kwargs)
        finally:
            self.length = 0
            if self.streams:
                self.streams.use_shared()
        hidden, *others = output if isinstance(output, tuple) else (output,)
        hidden = self._join(hidden, length) if ends[1] else self._groups.pack(hidden, length, self._names)
        if ends[1] and self._refuses_backward and hidden.requires_grad:
            hidden.register_hook(self._on_backward)
        return (hidden, *others) if isinstance(output, tuple) else hidden

    def _on_backward(self, _gradient: Tensor) -> None:
        if self._refuses_backward:
            raise Refusal(
                "the loss runs a backward through the blocks, but under engine.cp_size each rank gets only a part of "
                "the gradient there.",
                "Return the whole loss, or set engine.cp_size=1.",
            )

    def _can_divide(self, hidden: Tensor, arguments: list[Any]) -> bool:
        """Return whether the tokens of `hidden` can be divided.

        Every rank must get at least one token. Under context parallelism, the block's `arguments` must not include a
        key-value cache, since the cache would receive only this rank's tokens.
        """
        has_cache = self.cp.size > 1 and any(hasattr(argument, "get_seq_length") for argument in arguments)
        fewest = min(self.tp.lengths(length)[-1] for length in self.cp.lengths(hidden.shape[1]))
        return not (self.is_off or has_cache) and hidden.dim() == 3 and fewest > 0

    def _join(self, tokens: Tensor, length: int) -> Tensor:
        """Collective. Return the whole sequence, of which this rank has `tokens`."""
        return self.cp.gather(self.tp.gather(tokens, 1, self.cp.span(length)[1]), 1, length)
