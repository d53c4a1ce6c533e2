"""Completing the prompts of a dataset on all ranks together, for a validation or for `harness predict`.

A sharded model would gather all its weights for each new token. So where the whole model fits, each rank gathers the
weights once, and generates from that copy with no communication. Otherwise the ranks generate in lockstep on the
sharded model: a rank whose texts have ended keeps running the model until every rank's texts have ended.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from harness import liveness
from harness.config.schema import TrainerConfig
from harness.data.loading.batches import to_device
from harness.engines import unsharded
from harness.engines.base import Engine
from harness.tasks.task import TaskAdapter

_MEMORY_FRACTION = 0.5  # The copy may take this share of the free memory. The rest is for the key-value cache.
OnEngine = Callable[[Callable[[nn.Module, Any], Any], Any], Any]  # runs a function of the model and some inputs


class Completer:
    """Turns batches into generated texts. Call `complete` only inside the `running` context.

    Args:
        engine: The engine that holds the model.
        task: A task that has a `generation`.
        dataset: The dataset that the batches come from. Its `text_of` or `decode` turns tokens into text.
        preparation: How the run's data was prepared, such as its tokenizer. This decides where generated texts end.

    Attributes:
        in_lockstep: Whether the ranks generate together on the sharded model.
    """

    def __init__(self, engine: Engine, task: TaskAdapter, dataset: Any, preparation: Mapping[str, Any]) -> None:
        assert task.generation
        self._engine, self._task, self._generation, self._dataset = engine, task, task.generation, dataset
        self._preparation = preparation_for(dataset, preparation)
        self._copy: nn.Module | None = None
        self.in_lockstep = False

    @property
    def is_on_copy(self) -> bool:
        """Whether this rank generates alone, on its whole copy of the model."""
        return self._copy is not None

    @contextmanager
    def running(self, config: TrainerConfig) -> Iterator[None]:
        """Collective. Hold the whole copy of the model inside the block, if `config` and the free memory allow one."""
        engine, world = self._engine, self._engine.world
        with ExitStack() as stack:
            if engine.compiler:  # The shapes change with each new token, which would recompile the model.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if engine.group_size > 1 or world.peers > 1:
                unshards = config.unshard_to_generate
                if unshards is None:
                    fits = unsharded.model_bytes(engine) < _MEMORY_FRACTION * unsharded.free_bytes(world)
                    unshards = all(world.negotiate("generate", fits, usual=True))
                self.in_lockstep = not unshards
                if unshards:
                    self._copy = stack.enter_context(unsharded.plain_model(engine))
            yield

    def complete(self, batch: Any, indices: Sequence[int], on_engine: OnEngine) -> dict[str, list[str]]:
        """Collective. Complete the prompts of `batch`, and return columns that have one text for each sample.

        The columns are `generated` and, where the data provides them, `reference` and `prompt`.

        `indices` are the samples' indices in the dataset. A padding batch, which a rank runs only to join the others'
        collective calls, has no indices and gives no columns. `on_engine` runs a function on the sharded model.
        """
        prompts = self._task.inner.prompts(batch)

        def generate(model: nn.Module, inputs: Any) -> Any:
            with _beating(model):
                on_device = prompts._replace(inputs=inputs)
                return self._generation.complete(model, on_device, self._preparation, self.in_lockstep)

        if self._copy is None:
            generated, references = on_engine(generate, prompts.inputs)
        elif indices:
            with torch.no_grad(), self._engine.precision.autocast():
                device_inputs = to_device(prompts.inputs, self._engine.world.device, False)
                generated, references = generate(self._copy, device_inputs)
        if not indices:
            return {}
        columns = {"generated": list(map(self._text_of, generated))}
        if prompts.references is None:
            return columns
        dataset, inputs = self._dataset, prompts.inputs
        if hasattr(dataset, "reference"):
            columns["reference"] = [dataset.reference(index) for index in indices]
        else:
            columns["reference"] = list(map(self._text_of, references))
        if not hasattr(dataset, "sample_name") and {"input_ids", "attention_mask"} <= inputs.keys():
            rows = zip(inputs["input_ids"], inputs["attention_mask"].bool(), strict=True)
            columns["prompt"] = [self._text_of(tokens[mask].tolist()) for tokens, mask in rows]
        return columns

    def _text_of(self, tokens: list[int]) -> str:
        decode = getattr(self._dataset, "text_of", None) or getattr(self._dataset, "decode", None)
        return decode(tokens) if decode else " ".join(map(str, tokens))


@contextmanager
def _beating(model: nn.Module) -> Iterator[None]:
    """Send the hang watchdog a heartbeat for each new token inside the block, from hooks on the model's embeddings."""
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: liveness.heartbeat()))
        yield


def score(task: TaskAdapter, texts: Mapping[str, Any]) -> dict[str, float]:
    """Return the text metrics of `task` for the columns `texts`. Space around a text does not count."""
    assert task.generation
    generated, references = ([text.strip() for text in texts[key]] for key in ("generated", "reference"))
    return task.generation.metrics.compute(generated, references)


def preparation_for(dataset: Any, of_the_run: Mapping[str, Any]) -> dict[str, Any]:
    """Return the facts about the data that decide how texts are generated for `dataset`.

    The facts `of_the_run` take precedence, except that the dataset may be in another language or have longer targets.
    """
    own = getattr(dataset, "preparation", None)
    own = own if isinstance(own, dict) else {}
    merged = own | dict(of_the_run)
    if "language" in own:
        merged["language"] = own["language"]
    if "max_target_length" in own:
        merged["max_target_length"] = max(own["max_target_length"], merged["max_target_length"])
    return merged
