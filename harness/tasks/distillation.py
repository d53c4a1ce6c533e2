"""`task=distillation`: classification or next-token prediction, with a teacher's outputs as soft targets."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoint import dependencies, folder, trust
from harness.checkpoint.remote import downloads, remote_storage
from harness.config.parse import setting_value
from harness.errors import Refusal
from harness.init.teachers import EMATeacher, frozen, mark_of
from harness.tasks.classification import Classification
from harness.tasks.supervised import IGNORE


class Distillation(Classification):
    """The loss of Hinton et al. (2015): a mix of the KL divergence from a teacher and the labels' cross-entropy.

    Args:
        teacher: A model in any form that `harness.frozen` takes, or "ema" for the student's moving average. With None,
            `teacher_weights` must be a run of the harness, and the teacher is built from that run's `model` config.
        teacher_weights: The teacher's weights, from any source that `init.weights` takes.
        teacher_dtype: The dtype in which the teacher is kept, such as "bf16".
        temperature: The divisor that softens both models' logits.
        alpha: The weight of the KL divergence. The cross-entropy has the weight `1 - alpha`.
        label_smoothing: As in torch, for the labels' cross-entropy in training.

    Raises:
        Refusal: A number is out of range, there is no teacher, or "ema" is combined with weights or a dtype.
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
        self.temperature = setting_value(float, temperature, "task.temperature", above=0)
        self.alpha = setting_value(float, alpha, "task.alpha", least=0, most=1)
        if teacher == "ema":
            if teacher_weights or teacher_dtype:
                raise Refusal(
                    "task.teacher=ema has no weights or type of its own.",
                    "Leave out task.teacher_weights and task.teacher_dtype.",
                )
            self.teacher: nn.Module = EMATeacher()
        elif isinstance(teacher, nn.Module) and mark_of(teacher) and not (teacher_weights or teacher_dtype):
            self.teacher = teacher  # the user has called `harness.frozen` already
        else:
            model = _model_spec_of_run(teacher_weights) if teacher is None else teacher
            self.teacher = frozen(model, teacher_weights, teacher_dtype)

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """Return the loss and its parts: `hard` from the labels, and `soft` from the teacher.

        Targets of -100 count in neither part. Refuses a teacher whose number of outputs is not the model's.
        """
        # The teacher runs first, because an EMATeacher uses the model's buffers, which the model's forward changes.
        with torch.no_grad():
            teacher_logits = self._logits(self.teacher, *self._unpack(batch)).float()
        logits, targets = self._forward_rows(model, batch)
        if teacher_logits.numel() != logits.numel():
            raise Refusal(f"the teacher has {teacher_logits.shape[-1]} outputs, but the model has {logits.shape[-1]}.")
        log_probs = (logits / self.temperature).log_softmax(1)
        teacher_log_probs = (teacher_logits.reshape_as(logits) / self.temperature).log_softmax(1)
        divergences = nn.functional.kl_div(log_probs, teacher_log_probs, reduction="none", log_target=True).sum(1)
        has_target = torch.ones_like(divergences) if targets.is_floating_point() else targets != IGNORE
        soft = self.temperature**2 * (divergences * has_target).sum() / has_target.sum().clamp(min=1)
        hard = self._cross_entropy(logits, targets)
        self.parts_of_last_loss = {"accuracy": self._accuracy(logits.detach(), targets)}
        return {"loss": (1 - self.alpha) * hard + self.alpha * soft, "hard": hard, "soft": soft}


def _model_spec_of_run(weights: str | None) -> dict[str, Any]:
    """Return the `model` config of the run at `weights`. Refuses weights that are not from a run with such a config."""
    if weights and (linked_copy := dependencies.find(weights)):
        weights = str(linked_copy[1])
    if weights and (remote_storage.is_url(weights) or folder.has_checkpoint(Path(weights))):
        path, manifest = downloads.manifest_at(weights, "latest")
        if "_target_" in (spec := manifest.get("config", {}).get("model", {})):
            if not trust.is_trusted(manifest):
                trust.require_known({"model": spec}, path)
            return spec
    raise Refusal(
        "task=distillation has no teacher" + (f": {weights} is not a run with a model config." if weights else "."),
        "Set task.teacher_weights to a run's folder; or give task.teacher a _target_, or set it to ema.",
    )
