"""A few tokens from a language model, to read in TensorBoard."""

import torch

from harness.tasks.causal_lm import CausalLM
from harness.tasks.supervised import logits_of
from harness.training.job import Data
from harness.training.learner import Learner
from harness.training.validation import evaluating

_PROMPT, _NEW = 16, 32


def sample(learner: Learner, data: Data) -> str | None:
    """Collective. Continue the first validation sample greedily. None if the data has no `decode`."""
    if not isinstance(learner.task.inner, CausalLM) or not hasattr(data.dataset, "decode"):
        return None
    example = learner.world.broadcast_from_main(data.example)
    if not isinstance(example, tuple):
        return None
    # A window of fixed length needs no recompilation; a causal model does not see what lies past the position.
    tokens = example[0][None, : _PROMPT + _NEW].to(learner.world.device, copy=True)
    prompt = min(_PROMPT, max(1, tokens.shape[1] // 2))
    with learner.as_validated(), evaluating(learner.engine):
        for position in range(prompt, tokens.shape[1]):
            logits = learner.engine.run(lambda model: logits_of(model, tokens))
            tokens[0, position] = torch.argmax(logits[0, position - 1])
    decode = data.dataset.decode
    return f"{decode(tokens[0, :prompt].tolist())}»{decode(tokens[0, prompt:].tolist())}"
