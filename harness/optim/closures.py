"""Optimizers whose `step` calls a *closure* that computes the loss and the gradients again, as SAM and L-BFGS do.

Such an optimizer usually combines all parameters, for example in one norm. On a sharded engine, rank 0 therefore
gathers all parameters and runs the optimizer alone. At each call of the closure, rank 0 sends the weights back to the
shards, and all ranks repeat the forward and backward of the step's batch.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.compat.torch_names import foreach_copy_
from harness.distributed.world import World

Gradients = list[Tensor | None]  # the flat gradient of each of the engine's shards


class Closure(NamedTuple):
    """What the training step gives to an optimizer that takes a closure.

    Attributes:
        loss: The loss at the weights with which the step began.
        evaluate: A collective function that computes the loss and the gradients of the same batch at the current
            weights.
    """

    loss: float
    evaluate: Callable[[], tuple[float, Gradients]]


def is_required(optimizer: Any) -> bool:
    """Return whether the `step` of `optimizer` cannot do without a closure.

    Many optimizers declare `closure=None`, and then raise an error if they get no closure. To find those optimizers,
    `step` is called without a closure on an instance whose `__init__` has not run. An ordinary optimizer then fails
    with an AttributeError as soon as it reads an attribute. The real optimizer is not touched.
    """
    argument = inspect.signature(optimizer.step).parameters.get("closure")
    if argument is None or argument.default is argument.empty:
        return argument is not None
    try:
        inspect.unwrap(type(optimizer).step)(object.__new__(type(optimizer)))
    except AttributeError:
        return False
    except Exception as error:
        return isinstance(error, AssertionError) or "closure" in str(error).lower() or "not callable" in str(error)
    return False


def step(
    optimizer: Any,
    closure: Closure,
    gradients: Gradients,
    weights: list[Tensor],
    lending: Callable[[Gradients], AbstractContextManager[Any]],
    world: World,
    is_sharded: bool,
) -> None:
    """Collective. Call `optimizer.step` with a closure. If an evaluation raises, the weights are put back.

    Args:
        optimizer: The user's optimizer.
        closure: Evaluates the step's batch.
        gradients: The gradients that belong to `closure.loss`.
        weights: This rank's shards of the optimizer's parameters.
        lending: Takes a list of gradients, and returns a collective context. Inside the context, the optimizer's
            parameters hold their full values and those gradients. Leaving the context writes the values back to the
            shards.
        world: The job's ranks.
        is_sharded: Whether rank 0 alone runs the optimizer. Otherwise every rank runs it, and gets the same result.
    """
    start = [values.clone() for values in weights]
    is_first_call = True

    def call() -> Tensor:
        nonlocal is_first_call
        if is_sharded and world.is_main:
            world.broadcast(True, 0)
        lent.close()
        # L-BFGS makes its first call of the closure before it changes any weight. The training step has already
        # computed the loss and the gradients at those weights, so they are not computed again.
        is_known = is_first_call and not world.all_reduce_sum([not all(map(torch.equal, weights, start))])[0]
        is_first_call = False
        loss, new_gradients = (closure.loss, gradients) if is_known else closure.evaluate()
        lent.enter_context(lending(new_gradients))
        return torch.tensor(loss)

    try:
        with ExitStack() as lent:
            lent.enter_context(lending(gradients))
            if is_sharded and not world.is_main:
                while world.broadcast(None, 0):  # Rank 0 sends True before each evaluation, and False at the end.
                    call()
            else:
                optimizer.step(call)
                if is_sharded:
                    world.broadcast(False, 0)
    except Exception:
        foreach_copy_(weights, start)
        raise
