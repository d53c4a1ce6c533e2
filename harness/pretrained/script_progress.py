"""Reading how far another training script had come, from the checkpoint that it saved with `torch.save`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from harness.errors import Refusal, listing
from harness.pretrained import load_pretrained, optimizer_state

_STEP_KEYS = ("global_step", "step", "num_updates", "iter_num", "iteration")


class ScriptProgress(NamedTuple):
    """What a script's checkpoint says about its progress.

    Attributes:
        step: The number of steps made, including any that overflowed.
        updates: The number of times that its learning rate schedule was advanced.
        epoch: The number under `epoch`, if there is one. Scripts count epochs from 0 or from 1.
        scaler: The `state_dict()` of its gradient scaler, if it has saved one.
        lr: The highest learning rate in its optimizer, if it has saved one.
    """

    step: int
    updates: int
    epoch: int | None
    scaler: Mapping[str, Any] | None
    lr: float | None


def read(location: str) -> ScriptProgress:
    """Return the progress in the file at `location`, or in the files of all ranks.

    The step is the number under a usual key, checked against the optimizer's own count. Without such a key, it is that
    count. The scheduler's and the scaler's `state_dict()` are found under any key.

    Raises:
        Refusal: The files have no count of steps, or their counts contradict each other.
    """
    contents = [content for content in load_pretrained.load_torch_files(location) if isinstance(content, Mapping)]
    sections = [part for content in contents for part in (content, *content.values()) if isinstance(part, Mapping)]

    def numbers_under(key: str, among: list[Mapping[str, Any]] = sections) -> set[int]:
        values = (section.get(key) for section in among)
        return {int(value) for value in values if type(value) is int or (isinstance(value, Tensor) and not value.dim())}

    # Inside a section, such as the script's config, `steps` is more likely the length of the run.
    found = [*(numbers_under(key, contents) for key in (*_STEP_KEYS, "steps")), *map(numbers_under, _STEP_KEYS)]
    steps = next(filter(None, found), set())
    if len(steps) > 1:
        raise Refusal(f"{location} has the steps {listing(sorted(steps))}.", "Name the files of one checkpoint.")
    optimizers = list(optimizer_state.state_dicts_in(contents))
    entries = [entry for saved in optimizers for entry in saved["state"].values() if isinstance(entry, Mapping)]
    counts = [entry["step"] for entry in entries if "step" in entry]
    made = max((int(count[0] if isinstance(count, list) else count) for count in counts), default=None)
    scaler = next((section for section in sections if {"scale", "_growth_tracker"} <= section.keys()), None)
    if not steps and made is None:
        raise Refusal(f"{location} has no count of steps.", "Save the number of steps made under the key `step`.")
    step = steps.pop() if steps else made or 0
    if made is not None and made != step:
        # A script may save its loop's index, which is one less than its steps. It has made more steps than updates
        # only if a gradient scaler has skipped some.
        if made != step + 1 and not (scaler and step / 2 < made < step):
            cause = f"{location} is of step {step}, but its optimizer has made {made} updates."
            raise Refusal(cause, "Save the number of calls of optimizer.step() under the key `global_step`.")
        step = max(step, made)
    # A script may advance its scheduler only in the steps that did not overflow.
    scheduled = max(numbers_under("last_epoch"), default=step)
    updates = scheduled if made is not None and made <= scheduled <= step else step
    rates = [
        float(group["lr"]) for saved in optimizers for group in saved["param_groups"] if group.get("lr") is not None
    ]
    return ScriptProgress(step, updates, max(numbers_under("epoch"), default=None), scaler, max(rates, default=None))
