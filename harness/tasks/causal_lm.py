"""`task=causal_lm`: next-token prediction.

The data supplies targets that are already shifted: `targets[i]` is the token after `inputs[i]`, or -100 where there is
nothing to predict. With a large vocabulary, the model's forward skips its head (`deferred_logits.py`). The head and the
loss are then computed in chunks (`chunked_loss.py`), so that the full logits are never in memory.
"""

import inspect
import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from harness import seeding
from harness.config.parse import Switch, setting_value
from harness.data.loading.batches import Split
from harness.errors import BlockingNote, Refusal
from harness.pretrained.conversions import is_transformers_model
from harness.pretrained.description import unwrap_peft
from harness.tasks import chunked_loss
from harness.tasks.deferred_logits import DeferredLogits, deferring
from harness.tasks.generation import Generation, Prompts, decoder_prompts
from harness.tasks.supervised import IGNORE, Supervised, compute_logits, unpack, unpack_sample

# A *copy* is a target that equals the input at its own position, but not the next input. The data is taken to be
# unshifted once this many copies have been seen, unless some target has differed from the input at its own position.
_ENOUGH_COPIES = 32


class CausalLM(Supervised):
    """Cross-entropy over the tokens that have a target.

    Args:
        label_smoothing: As in torch. It applies to training alone.
        aux_loss: Whether to add the auxiliary loss of a model from transformers, such as a router's balancing loss.
        chunked_loss: Whether a large head and its loss may be computed in chunks, to save memory.
        z_loss: The weight of the squared log-partition, which is added to each token's loss in training.
        generate: Arguments of the model's `generate`, with which validation completes each sample's prompt.
        text_metrics: The metrics that score the texts from `generate`, as names of built-in metrics or of functions.
    """

    monitor = "val/loss"
    metric_names = ("perplexity", "accuracy", "tokens", "bits_per_byte")
    higher_is_better = {"perplexity": False, "accuracy": True}
    counts_tokens = True
    depends_on_split = False
    _is_shifted = False  # whether any target has been seen to differ from the input at its position
    _copies_seen = 0  # the number of targets that equal the input at their position, but not the next input
    _training_data: Split | None = None
    _token_bytes: Tensor | None = None  # the length in bytes of each token of the data that is being validated
    _has_replies = False  # whether the data that is being validated consists of conversations
    _pads_on_the_left = False  # whether the last batch that had an attention mask was padded on the left

    def __init__(
        self,
        label_smoothing: float = 0.0,
        aux_loss: bool = True,
        chunked_loss: bool = True,
        z_loss: float = 0.0,
        generate: Mapping[str, Any] | None = None,
        text_metrics: Any = None,
    ) -> None:
        super().__init__(label_smoothing)
        self.aux_loss = setting_value(Switch, aux_loss, "task.aux_loss")
        self.chunked_loss = setting_value(Switch, chunked_loss, "task.chunked_loss")
        self.z_loss = setting_value(float, z_loss, "task.z_loss", least=0)
        self.generation = Generation.if_given(generate, text_metrics)

    def expect_model(self, model: Any, *_: Any) -> list[str]:
        """Return a blocking note if `model` is bidirectional, like BERT, and so sees the tokens that it predicts."""
        if (
            is_transformers_model(model)
            and any(getattr(module, "is_causal", None) is False for module in model.modules())
            and getattr(model.config, "is_decoder", None) is False
            and not model.config.is_encoder_decoder
        ):
            cause = f"{type(model).__name__} sees the tokens that it is to predict."
            return [BlockingNote(cause, "Add +model.is_decoder=true.")]
        return []

    def expect_training_data(self, split: Split) -> list[str]:
        """Keep the training data `split`, to look at more samples if a batch seems unshifted. Returns no notes."""
        self._training_data = split if split.length else None
        return []

    def expect_evaluated_data(self, dataset: Any, device: torch.device) -> None:
        """Record whether `dataset` has conversations, and copy each token's length in bytes to `device`."""
        self._has_replies = "chat_template" in (getattr(dataset, "preparation", None) or {})
        lengths = getattr(dataset, "token_bytes", None)
        self._token_bytes = None if lengths is None else torch.as_tensor(lengths).to(device)

    def prompts(self, batch: Any) -> Prompts:
        """Return the prompt of each sample in `batch`, and the tokens that should follow the prompt."""
        return decoder_prompts(batch, self._has_replies)

    def count(self, batch: Any) -> float:
        """Return the number of tokens that have a target.

        The batch is still on the CPU, so this is also where unshifted targets and left padding are detected.
        """
        inputs, targets = unpack(batch)
        if not self._is_shifted:
            self._require_shifted(inputs, targets)
        if isinstance(inputs, Mapping) and (mask := inputs.get("attention_mask")) is not None and mask.dim() == 2:
            self._pads_on_the_left = bool((mask[:, 1:] > mask[:, :-1]).any())
        return super().count(batch)

    def tokens(self, batch: Any) -> int:
        """Return the number of input tokens in `batch`, without padding."""
        return count_input_tokens(*unpack(batch))

    def loss(self, model: nn.Module, batch: Any) -> Any:
        """Return the mean cross-entropy, plus the z-loss and the model's auxiliary loss if there are any.

        If the loss has several terms, they are also logged, as `cross_entropy`, `z_loss` and `aux_loss`.
        """
        inputs, targets = self._unpack(batch)
        logits, aux_loss = self._forward_deferring(model, inputs, targets, self.aux_loss)
        terms = {}
        if isinstance(logits, DeferredLogits):
            labels, count = targets.reshape(-1).long(), (targets != IGNORE).sum().clamp(min=1)
            total, z_total = chunked_loss.summed_loss(logits, labels, self.label_smoothing, self.z_loss)
            loss = total / count
            if self.z_loss:
                terms["z_loss"] = z_total / count
        else:
            logits, labels = self._rows(logits, targets)
            loss = self._cross_entropy(logits, labels)
            if self.z_loss:
                has_target = (labels != IGNORE).view(len(logits), -1)[:, 0]
                z_total = (self.z_loss * logits.logsumexp(1).square() * has_target).sum()
                terms["z_loss"] = z_total / has_target.sum().clamp(min=1)
                loss = loss + terms["z_loss"]
        if aux_loss is not None:
            # A router's balancing loss is computed from the tokens of one forward, as in transformers. So it changes
            # with the way in which ranks and micro-batches divide the batch.
            self.depends_on_split = True
            terms["aux_loss"], loss = aux_loss, loss + aux_loss
        if terms:
            terms["cross_entropy"] = loss - sum(terms.values())
            self.parts_of_last_loss = {name: term.detach() for name, term in terms.items()}
        return loss

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Return the summed loss, the number of correct predictions, and each sample's mean loss and token count."""
        inputs, targets = self._unpack(batch)
        logits, _ = self._forward_deferring(model, inputs, targets, with_aux_loss=False)
        if isinstance(logits, DeferredLogits):
            labels = targets.reshape(-1).long()
            losses, predictions = chunked_loss.losses_and_predictions(logits, labels)
        else:
            logits, labels = self._rows(logits, targets)
            losses, predictions = nn.functional.cross_entropy(logits, labels, reduction="none"), logits.argmax(1)
        losses = losses.view(len(targets), -1)
        tokens = (labels != IGNORE).view_as(losses).sum(1)
        sums = {}
        if (lengths := self._token_bytes) is not None and not labels.is_floating_point():
            sums["bytes"] = (lengths[labels.clamp(0, len(lengths) - 1)] * (labels != IGNORE)).sum()
        return sums | {
            "loss": losses.double().sum(),
            "hits": (predictions == labels).sum(),
            "each/loss": losses.sum(1) / tokens.clamp(min=1),
            "each/tokens": tokens,
        }

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, Any]:
        """Return the perplexity, the accuracy, the number of tokens that have a target, and the bits per byte."""
        metrics = {"perplexity": (totals["loss"] / count).exp(), "accuracy": totals["hits"] / count, "tokens": count}
        if totals.get("bytes"):
            metrics["bits_per_byte"] = totals["loss"] / math.log(2) / totals["bytes"]
        return metrics

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, Tensor]:
        """Return the next token that `model` finds likeliest after each position of `inputs`."""
        return {"next_tokens": compute_logits(model, inputs).argmax(-1)}

    def _require_shifted(self, inputs: Any, targets: Tensor) -> None:
        """Refuse targets that equal the inputs, from which a model would learn to copy its input.

        transformers' collators make unshifted batches, since transformers' models shift the labels themselves.
        """
        self._compare_with_inputs(inputs, targets)
        if (split := self._training_data) and split.length and not self._is_shifted:
            # A small batch's inputs may equal its targets by chance. So, once, check samples from all over the data.
            self._training_data = None
            with seeding.preserved():
                for place in range(0, split.length, max(1, split.length // 64)):
                    self._compare_with_inputs(*unpack_sample(split, place))
            # After so wide a search, four copies are evidence enough. Scale the count so that four reach the threshold.
            self._copies_seen *= _ENOUGH_COPIES // 4
        if not self._is_shifted and self._copies_seen >= _ENOUGH_COPIES:
            raise Refusal(
                "the targets equal the inputs, but causal_lm wants them shifted: target[i] is input[i + 1].",
                "Return tokens[:-1] and labels[1:].",
            )

    def _compare_with_inputs(self, inputs: Any, targets: Tensor) -> None:
        """Update `_is_shifted` and `_copies_seen` from one batch."""
        tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
        if not isinstance(tokens, Tensor) or tokens.shape != targets.shape or not targets.dim():
            self._is_shifted = True  # there is nothing to compare
            return
        has_target = targets != IGNORE
        next_tokens = nn.functional.pad(tokens[..., 1:].long(), (0, 1), value=-1)
        self._is_shifted |= bool((tokens != targets)[has_target].any())
        self._copies_seen += int((next_tokens != targets)[has_target].sum())

    def _unpack(self, batch: Any) -> tuple[Any, Tensor]:
        inputs, targets = unpack(batch)
        has_pairs = targets.dim() == 3 and targets.shape[1] == 2 and not targets.is_floating_point()
        if has_pairs and isinstance(inputs, Mapping):
            raise Refusal("the data has pairs of a chosen and a rejected reply.", "Use task=dpo.")
        return inputs, targets

    def _forward_deferring(
        self, model: nn.Module, inputs: Any, targets: Tensor, with_aux_loss: bool
    ) -> tuple[Tensor | DeferredLogits, Tensor | None]:
        """Call `_forward`, and let a large head return `DeferredLogits` if the loss can be computed in chunks."""
        if self._pads_on_the_left and not is_transformers_model(unwrap_peft(model)) and _takes_only_tokens(model):
            raise Refusal("the batch is padded on the left, and the model takes no mask.", "Pad it on the right.")
        with deferring(model) if self.chunked_loss and not targets.is_floating_point() else nullcontext():
            logits, aux_loss = self._forward(model, inputs, targets, with_aux_loss)
        if isinstance(logits, DeferredLogits):
            self._require_fit(logits.shape, targets)
            if logits.is_materialized:
                return logits.tensor, aux_loss
        return logits, aux_loss

    def _forward(self, model: nn.Module, inputs: Any, targets: Tensor, with_aux_loss: bool) -> tuple[Any, Any]:
        """Run the model, and return its logits and its auxiliary loss or None. `Seq2Seq` overrides this."""
        return run_language_model(model, inputs, with_aux_loss)


def token_losses(
    model: nn.Module, inputs: Any, targets: Tensor, *, label_smoothing: float = 0.0, z_loss: float = 0.0
) -> Tensor:
    """Run a causal language model, and return each token's cross-entropy. Call it in a task's `loss` or `evaluate`.

    If the model is the built-in GPT or comes from transformers, and its head is large, the logits are computed in
    chunks and recomputed in backward. The full logits are then never in memory. For any other model, the same result is
    computed from the full logits.

    Args:
        model: The model.
        inputs: The token ids, or a dict of the model's keyword arguments.
        targets: The token that follows each position, or -100 where there is nothing to predict.
        label_smoothing: As in torch.
        z_loss: The weight of the squared log-partition, which is added to each token's loss.

    Returns:
        An fp32 tensor in the shape of `targets`, which is 0 where the target is -100.

    Raises:
        Refusal: The model's output does not have a row for each target.
    """
    with deferring(model):
        logits: Any = run_language_model(model, inputs, with_aux_loss=False)[0]
    if logits.shape[:-1] != targets.shape:
        raise Refusal(f"the model's output, {list(logits.shape)}, does not fit the targets, {list(targets.shape)}.")
    labels = targets.reshape(-1).long()
    if isinstance(logits, DeferredLogits) and not logits.is_materialized:
        # The chunked loss would take a label such as -1 for token 0. Such a label is moved past the vocabulary, so that
        # the lookup fails as `cross_entropy` does.
        labels = labels.where((labels >= 0) | (labels == IGNORE), logits.shape[-1])
        return chunked_loss.losses_by_row(logits, labels, label_smoothing, z_loss).view_as(targets)
    rows = logits.flatten(0, -2).float()
    losses = nn.functional.cross_entropy(rows, labels, reduction="none", label_smoothing=label_smoothing)
    if z_loss:
        losses = losses + z_loss * rows.logsumexp(1).square() * (labels != IGNORE)
    return losses.view_as(targets)


def run_language_model(model: nn.Module, inputs: Any, with_aux_loss: bool) -> tuple[Tensor, Tensor | None]:
    """Run the causal language `model` on `inputs`, and return its logits and its auxiliary loss.

    The auxiliary loss is what a model from transformers adds to the cross-entropy in its own loss. It is None if the
    model has none, or if `with_aux_loss` is false.

    Raises:
        Refusal: The model's auxiliary loss cannot be separated from its cross-entropy.
    """
    core = unwrap_peft(model)
    if not is_transformers_model(core) or isinstance(inputs, tuple | list):
        has_mask = isinstance(inputs, Mapping) and inputs.keys() == {"input_ids", "attention_mask"}
        if has_mask and _takes_only_tokens(model):
            inputs = inputs["input_ids"]  # a causal model needs no mask, as it never attends to padding on the right
        return compute_logits(model, inputs), None
    if not isinstance(inputs, Mapping):
        inputs = {"input_ids": inputs}
    config = core.config.get_text_config()
    # A key-value cache is of no use here. With a cache, transformers would also let the documents that are packed into
    # one row attend to each other.
    if "position_ids" in inputs or getattr(config, "use_cache", False):
        inputs = {"use_cache": False, **inputs}
    has_aux_loss = getattr(config, "output_router_logits", False) or getattr(config, "z_loss_coefficient", 0)
    if not (with_aux_loss and has_aux_loss):
        return compute_logits(model, inputs), None

    # Given labels, the model adds its weighted auxiliary terms to the result of its `loss_function`. If that function
    # returns zero, the model's loss is the auxiliary loss alone.
    was_called = False

    def zero_loss(logits: Tensor, *_: Any, **__: Any) -> Tensor:
        nonlocal was_called
        was_called = True
        return logits.new_zeros((), dtype=torch.float32)

    original, core.loss_function = core.loss_function, zero_loss
    try:
        output = model(**inputs, labels=inputs["input_ids"])
    finally:
        core.loss_function = original
    if not was_called:
        raise Refusal(
            f"{type(core).__name__} has an auxiliary loss that cannot be told from its cross-entropy.",
            "Write a task that returns the model's own loss, or set task.aux_loss=false.",
        )
    return output.logits, output.loss


def _takes_only_tokens(model: nn.Module) -> bool:
    """Return whether the model's `forward` has a single ordinary argument, and so cannot be given a mask."""
    kinds = [argument.kind for argument in inspect.signature(model.forward).parameters.values()]
    return kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD]


def count_input_tokens(inputs: Any, targets: Tensor) -> int:
    """Return the number of tokens in `inputs`, without padding.

    An attention mask marks the padding. A row into which several documents are packed has `position_ids` instead of a
    mask. In such a row, the padding is whatever follows the last of the `targets` that is not -100.
    """
    if isinstance(inputs, Mapping):
        if (mask := inputs.get("attention_mask")) is not None and mask.dim() < 4:
            return int(mask.count_nonzero())
        if "position_ids" in inputs:
            return int((targets != IGNORE).flip(-1).cumsum(-1).count_nonzero())
    return targets.numel()
