"""Tensor parallelism, as in Megatron-LM: each rank holds some columns or rows of a linear layer.

A *colwise* layer gives each rank some of the output features. The code after that layer works on those features alone,
for example on some of the attention heads. A *rowwise* layer then reads the features, and the ranks sum their results.
The module that holds such a pair of layers, such as an MLP, is their *parent*.

Under sequence parallelism, each rank has only some tokens outside the parent. The parent first gathers all tokens, and
the rowwise layer's sum is a reduce-scatter, which leaves each rank with its own tokens again.

A layer returns a copy of a collective call's result, because the model may change a layer's output in place, and
autograd forbids that for the result itself.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.errors import Refusal
from harness.parallel.forwards import Forward, shadowing, with_hidden, wrap_forward
from harness.parallel.groups import Group
from harness.parallel.plans import PlannedLayer
from harness.parallel.sequence import SequenceSplit


class Cut(NamedTuple):
    """How a parameter is divided: the ranks of `group` each get a slice of its dimension `dim`.

    If the parameter fuses several layers, as a joint projection of queries, keys and values does, then `dim` consists
    of that many equal `parts`. A rank gets a slice of each part.
    """

    group: Group
    dim: int
    parts: int = 1

    def spans(self, shape: torch.Size) -> list[tuple[int, int]]:
        """Return the start and the length along `dim` of each piece that this rank has of a tensor of this `shape`."""
        part = shape[self.dim] // self.parts
        start, length = self.group.span(part)
        return [(number * part + start, length) for number in range(self.parts)]

    def local_shape(self, shape: torch.Size) -> torch.Size:
        """Return the shape of this rank's pieces of a tensor of this `shape`, once they are joined."""
        sizes = list(shape)
        sizes[self.dim] = sum(length for _, length in self.spans(shape))
        return torch.Size(sizes)


def allows_sequence_parallelism(layers: list[PlannedLayer], blocks: list[nn.Module]) -> bool:
    """Return whether each rank can keep only some tokens everywhere but in the parents of the split `layers`.

    It can if two conditions hold. The parent of each split layer must be a submodule of one of the `blocks`, and must
    have a rowwise layer. And the blocks must have attention modules, each of which is such a parent, because attention
    needs all tokens and only a parent gathers them.
    """
    parents = {layer.parent for layer in layers if not layer.style.is_colwise}
    inside = {module for block in blocks for module in block.modules() if module is not block}
    attention = {child for block in blocks for child in block.children() if "attention" in type(child).__name__.lower()}
    is_paired = all(layer.parent in parents and layer.parent in inside for layer in layers)
    return is_paired and bool(attention) and attention <= parents


class TensorSplit:
    """Splits linear layers among the ranks of `group`. `split` says how the tokens are divided while they run.

    Attributes:
        cuts: How each split parameter is divided. The engine gives the layers their slices.
    """

    def __init__(self, group: Group, split: SequenceSplit) -> None:
        self._group, self._split = group, split
        self._switches_streams = False
        self.cuts: dict[nn.Parameter, Cut] = {}

    def split_layers(self, layers: list[PlannedLayer], may_have_dropout: bool) -> None:
        """Split the `layers`.

        Between a colwise and a rowwise layer, each rank has different features, which need different dropout masks. So
        if the model `may_have_dropout`, each rank draws random numbers from a stream of its own there. Where the ranks
        have the same tensors, they draw from a shared stream, which gives them all the same numbers.

        Raises:
            Refusal: A layer has an adapter other than plain LoRA.
        """
        self._switches_streams = may_have_dropout
        for layer in layers:
            self._cut(layer)
            wrap_forward(layer.module, self._colwise if layer.style.is_colwise else self._rowwise, layer)
        if may_have_dropout:
            for parent in dict.fromkeys(layer.parent for layer in layers if layer.style.is_colwise):
                wrap_forward(parent, self._ending_on_shared_stream)
        if self._split.tp.size > 1:
            for parent in dict.fromkeys(layer.parent for layer in layers):
                wrap_forward(parent, self._with_all_tokens)
        sharing = {layer.parent: layer.indivisible_count for layer in layers if layer.shares_heads(self._group.size)}
        for parent, heads in sharing.items():
            wrap_forward(parent, self._with_shared_heads, parent, heads)

    def split_vocabulary(self, embedding: nn.Embedding, head: nn.Linear) -> None:
        """Give each rank a part of the vocabulary in the `embedding` and the `head`, which may be tied."""
        self.cuts |= dict.fromkeys([*embedding.parameters(), *head.parameters()], Cut(self._group, 0))
        wrap_forward(embedding, self._look_up, embedding)
        wrap_forward(head, self._all_logits, head)

    def _cut(self, layer: PlannedLayer) -> None:
        """Record how the layer's parameters are divided.

        Of a LoRA adapter, only one factor is divided: `lora_B` in a colwise layer, and `lora_A` in a rowwise layer. The
        bias of a rowwise layer stays whole.
        """
        is_colwise = layer.style.is_colwise
        cut = Cut(self._group, 0, layer.style.parts) if is_colwise else Cut(self._group, 1)
        for name, parameter in layer.module.named_parameters():
            name = name.removeprefix("base_layer.")
            is_plain_lora = name.startswith(("lora_A.", "lora_B.")) and name.endswith(".weight")
            if name not in ("weight", "bias") and not is_plain_lora:
                raise Refusal(f"tensor parallelism cannot split {layer.path}.{name}.", "Use plain LoRA.")
            is_factor = name.startswith("lora_B." if is_colwise else "lora_A.")
            if name == "weight" or is_factor or (name == "bias" and is_colwise):
                self.cuts[parameter] = cut

    def _colwise(self, layer: PlannedLayer, forward: Forward, hidden: Tensor) -> Tensor:
        group, style, split = self._group, layer.style, self._split
        output = forward(hidden)
        if style.is_whole_outside or split.is_off or layer.shares_heads(group.size):
            output = group.gather(output.unflatten(-1, (style.parts, -1)), -1, layer.features).flatten(-2)
            if style.is_whole_outside or split.is_off:
                return output.clone()
            heads = layer.indivisible_count
            output = output.unflatten(-1, (heads, -1))[..., group.rank * heads // group.size, :].contiguous()
        if self._switches_streams and layer.module.training and not split.length and split.streams:
            split.streams.use_own(hidden.device)
        return output

    def _rowwise(self, layer: PlannedLayer, forward: Forward, hidden: Tensor) -> Tensor:
        group, split, bias = self._group, self._split, layer.linear.bias
        if layer.style.is_whole_outside or split.is_off:
            hidden = group.chunk(hidden, -1)
        if bias is None:
            term = forward(hidden)
        elif getattr(forward, "__func__", None) is nn.Linear.forward:
            term = nn.functional.linear(hidden, layer.linear.weight)
        else:
            with shadowing(layer.linear, "bias", None):  # The bias must be added once, after the sum.
                term = forward(hidden)
        if self._switches_streams and not split.length and split.streams:
            split.streams.use_shared()
        if not (length := split.tp_length):
            output = group.all_reduce(term)
        elif term.dim() == 2:  # A mixture of experts flattens the batch before it calls its shared expert.
            output = group.reduce_scatter(term.unflatten(0, (-1, length)), 1).flatten(0, 1)
        else:
            output = group.reduce_scatter(term, 1)
        return output.clone() if bias is None else output + bias.to(output.dtype)

    def _ending_on_shared_stream(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Run the parent of a colwise layer. Afterwards go back to the shared random stream, even after an exception.

        Activation checkpointing ends a recomputation with an exception, possibly before the rowwise layer has switched
        back to the shared stream.
        """
        try:
            return forward(*args, **kwargs)
        finally:
            if self._split.streams and not self._split.length:
                self._split.streams.use_shared()

    def _with_all_tokens(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Run the parent of a pair of layers on the tokens of all tensor-parallel ranks."""
        group, length = self._group, self._split.tp_length

        def gather(hidden: Tensor) -> Tensor:
            if hidden.dim() == 2:
                return group.gather(hidden.unflatten(0, (-1, group.span(length)[1])), 1, length).flatten(0, 1)
            return group.gather(hidden, 1, length)

        if length:
            args, kwargs = with_hidden(args, kwargs, gather)
        return forward(*args, **kwargs)

    def _with_shared_heads(self, attention: Any, heads: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Run grouped-query attention that has fewer key-value `heads` than there are ranks.

        This rank has one key-value head, and only some of the query heads that belong to that key-value head.
        """
        sharing_ranks = 1 if self._split.is_off else self._group.size // heads
        with shadowing(attention, "num_key_value_groups", attention.num_key_value_groups // sharing_ranks):
            return forward(*args, **kwargs)

    def _look_up(self, embedding: nn.Embedding, forward: Forward, tokens: Tensor) -> Tensor:
        """Look up the tokens that this rank has rows for, and sum the ranks' results."""
        rows, is_here = own_rows(tokens, self._group, embedding.num_embeddings)
        rows = rows.where(tokens >= 0, tokens)  # A negative token must fail the lookup, as in an undivided table.
        start, length = self._group.span(embedding.num_embeddings)
        padding = -1 if embedding.padding_idx is None else embedding.padding_idx - start
        with shadowing(embedding, "padding_idx", padding if 0 <= padding < length else None):
            return self._group.all_reduce(forward(rows).masked_fill(~is_here.unsqueeze(-1), 0)).clone()

    def _all_logits(self, head: nn.Linear, forward: Forward, hidden: Tensor) -> Tensor:
        return self._group.gather(forward(hidden), -1, head.out_features).clone()


def own_rows(tokens: Tensor, group: Group, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Return the row of each of `tokens` in this rank's part of a `vocabulary` that the ranks of `group` divide.

    The second result says which tokens this rank has a row for. The other tokens get the row 0. A token beyond the
    vocabulary counts as the last rank's. The lookup then fails on that rank, just as it would in an undivided table.
    """
    start, length = group.span(vocabulary)
    is_here = tokens >= start
    if group.rank < group.size - 1:
        is_here &= tokens < start + length
    return torch.where(is_here, tokens - start, 0), is_here
