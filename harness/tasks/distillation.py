"""`task=distillation`: classification, or the prediction of next tokens, with a teacher's outputs as soft targets."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoint import dependencies, downloads, folder, remote, trust
from harness.errors import Refusal
from harness.init.teachers import EMATeacher, frozen, mark_of
from harness.tasks.classification import Classification
from harness.tasks.supervised import IGNORE


class Distillation(Classification):
    """The loss of Hinton et al. (2015): `alpha` of the teacher's part, and the rest of the labels' cross-entropy.

    `teacher` is a model as `harness.frozen` takes it, or "ema". Without it, `teacher_weights` must be a run of the
    harness, whose stored model is built.
    """

    def __init__(
        self,
        teacher: Any = None,
        teacher_weights: str | None = None,
        teacher_dtype: str | None = None,
        temperature: float = 2.0,
        alpha: float = 0.5,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(label_smoothing)
        if not (
            all(isinstance(it, int | float) for it in (temperature, alpha)) and temperature > 0 and 0 <= alpha <= 1
        ):
            raise Refusal(f"task.temperature is {temperature!r} and task.alpha {alpha!r}.", "Use above 0, and 0 to 1.")
        self.temperature, self.alpha = temperature, alpha
        self.teacher: nn.Module
        if teacher == "ema":
            if teacher_weights or teacher_dtype:
                raise Refusal("task.teacher=ema has no weights or type of its own.", "Leave those settings out.")
            self.teacher = EMATeacher()
        elif isinstance(teacher, nn.Module) and mark_of(teacher) and not (teacher_weights or teacher_dtype):
            self.teacher = teacher
        else:
            model = _model_of_run(teacher_weights) if teacher is None else teacher
            self.teacher = frozen(model, teacher_weights, teacher_dtype)

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """The total, and its parts `hard` and `soft`. Targets of -100 count in neither."""
        with torch.no_grad():  # first, so that an EMATeacher has the buffers that the step began with
            inputs, targets = self._unpack(batch)
            taught = self._logits(self.teacher, inputs, targets).float()
        logits, targets = self._flat(model, batch)
        if taught.numel() != logits.numel():
            raise Refusal(f"the teacher has {taught.shape[-1]} outputs, but the model has {logits.shape[-1]}.")
        own, wanted = ((it / self.temperature).log_softmax(1) for it in (logits, taught.reshape_as(logits)))
        divergences = nn.functional.kl_div(own, wanted, reduction="none", log_target=True).sum(1)
        counted = torch.ones_like(divergences) if targets.is_floating_point() else targets != IGNORE
        soft = self.temperature**2 * (divergences * counted).sum() / counted.sum().clamp(min=1)
        hard = self._cross_entropy(logits, targets)
        return {"loss": (1 - self.alpha) * hard + self.alpha * soft, "hard": hard, "soft": soft}


def _model_of_run(weights: str | None) -> dict[str, Any]:
    if kept := weights and dependencies.find(weights):
        weights = str(kept[1])
    if weights and (remote.is_url(weights) or folder.holds_any(Path(weights))):
        path, content = downloads.manifest_at(weights, "latest")
        if "_target_" in (spec := content.get("config", {}).get("model", {})):
            if not trust.is_trusted(content):
                trust.require_known({"model": spec}, path)
            return spec
    raise Refusal(
        "task=distillation has no teacher" + (f": {weights} is no run that names its model." if weights else "."),
        "Set task.teacher_weights to a run's folder; or give task.teacher a _target_, or set it to ema.",
    )
