"""Reading the step and epoch that another training script had reached, from its `torch.save` checkpoint."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from harness.errors import Refusal, listing
from harness.pretrained import load_pretrained, optimizer_state

_STEP_KEYS = ("global_step", "step", "num_updates", "iter_num", "iteration")


class ScriptProgress(NamedTuple):
    """What a script's checkpoint says about its progress.

    Attributes:
        step: The number of steps made, including any that a gradient scaler skipped after an overflow.
        updates: The number of times that the script's learning rate schedule was advanced.
        epoch: The number under the key `epoch`, if there is one. A script may count epochs from 0 or from 1.
        scaler: The `state_dict()` of the script's gradient scaler, if it was saved.
        lr: The highest learning rate in the script's optimizer, if that was saved.
    """

    step: int
    updates: int
    epoch: int | None
    scaler: Mapping[str, Any] | None
    lr: float | None


def read(location: str) -> ScriptProgress:
    """Return the progress in the file at `location`, or in the files of all ranks.

    The step is read from a usual key, such as `global_step`, and checked against the optimizer's own count of updates.
    If there is no such key, the optimizer's count is the step. The scheduler's and the scaler's `state_dict()` are
    found under any key.

    Raises:
        Refusal: The files have no count of steps, or their counts contradict each other.
    """
    contents = [content for content in load_pretrained.load_torch_files(location) if isinstance(content, Mapping)]
    sections = [part for content in contents for part in (content, *content.values()) if isinstance(part, Mapping)]

    def numbers_under(key: str, among: list[Mapping[str, Any]] = sections) -> set[int]:
        values = (section.get(key) for section in among)
        return {int(value) for value in values if type(value) is int or (isinstance(value, Tensor) and not value.dim())}

    # The key `steps` counts only at the top level. In a nested dict, such as the script's config, it is more likely the
    # planned length of the run.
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
        # The two counts may differ for two reasons. A script may save its loop's index, which is one less than the
        # number of updates. Or a gradient scaler may have skipped some updates, which leaves fewer updates than steps.
        if made != step + 1 and not (scaler and step / 2 < made < step):
            cause = f"{location} is of step {step}, but its optimizer has made {made} updates."
            raise Refusal(cause, "Save the number of calls of optimizer.step() under the key `global_step`.")
        step = max(step, made)
    # Some scripts do not advance their scheduler in a step that overflows. So use the scheduler's own count of steps,
    # `last_epoch`, if that count lies between the optimizer's number of updates and the number of steps.
    scheduled = max(numbers_under("last_epoch"), default=step)
    updates = scheduled if made is not None and made <= scheduled <= step else step
    rates = [
        float(group["lr"]) for saved in optimizers for group in saved["param_groups"] if group.get("lr") is not None
    ]
    return ScriptProgress(step, updates, max(numbers_under("epoch"), default=None), scaler, max(rates, default=None))
