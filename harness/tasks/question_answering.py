"""`task=question_answering`: finding the span of a context that answers a question, as in SQuAD.

A context that is too long for the model is cut into overlapping *windows*. Each window is one row of a batch.
"""

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.config.parse import setting_value
from harness.data.loading.batches import Split
from harness.errors import Refusal

_SPANS_PER_WINDOW = 12  # This many of a window's best spans are candidates, as in transformers' pipeline.


class QuestionAnswering:
    """The mean cross-entropy of the answer's first and last token, on the batches of `data=squad`.

    An answer is chosen as transformers' question-answering pipeline chooses it. The best spans of each window are
    widened to whole words, and the scores of spans with the same text are added up.

    Args:
        max_answer_length: The most tokens in a predicted answer.
        no_answer: Whether the model may answer with the empty text, as SQuAD 2.0 needs.

    Raises:
        Refusal: A setting is malformed, or torchmetrics is not installed.
    """

    monitor = "val/f1"
    metric_names = ("exact_match", "f1")
    higher_is_better = {"exact_match": True, "f1": True}
    predicts_from_batch = True

    def __init__(self, max_answer_length: int = 15, no_answer: bool = False) -> None:
        if not importlib.util.find_spec("torchmetrics"):
            raise Refusal("task=question_answering needs torchmetrics.", "Install the text extra.")
        self.max_answer_length = setting_value(int, max_answer_length, "task.max_answer_length", least=1)
        self.no_answer = setting_value(bool, no_answer, "task.no_answer")

    def expect_training_data(self, split: Split) -> list[str]:
        """Refuse training data `split` with unanswerable questions, unless `no_answer` is set. Returns no notes."""
        self.expect_evaluated_data(split.dataset)
        return []

    def expect_evaluated_data(self, dataset: Any, *_: Any) -> None:
        """Refuse a `dataset` with unanswerable questions, unless `no_answer` is set."""
        if (count := getattr(dataset, "unanswerable", 0)) and not self.no_answer:
            raise Refusal(f"{count:,} question(s) have no answer.", "Set task.no_answer=true, or remove them.")

    def count(self, batch: Any) -> int:
        """Return the number of windows in `batch`."""
        if not isinstance(batch, Mapping) or "spans" not in batch:
            raise Refusal("task=question_answering needs questions with their contexts.", "Use data=squad.")
        return len(batch["labels"])

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the mean loss over the windows."""
        return nn.functional.cross_entropy(_logits(model, batch), batch["labels"])

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Return the sums of the windows' losses and of the questions' scores, and each question's answer."""
        from torchmetrics.functional.text import squad

        logits, questions = _logits(model, batch), batch["questions"]
        found = self._answers(logits, batch)
        scores = [
            squad({"prediction_text": text, "id": ""}, {"answers": {"text": question.answers or [""]}, "id": ""})
            for text, question in zip(found["answer"], questions, strict=True)
        ]
        by_question = {
            name: torch.stack([score[name] for score in scores]).double() / 100 for name in self.metric_names
        }
        columns = found | {"references": [question.answers for question in questions]} | by_question
        losses = nn.functional.cross_entropy(logits, batch["labels"], reduction="none").double().mean(1)
        sums = {name: values.sum() for name, values in by_question.items()}
        each = {f"each/{name}": rows for name, rows in columns.items()}
        return sums | {"loss": losses.sum(), "questions": len(questions)} | each

    def summarize(self, totals: Mapping[str, Tensor], _count: float) -> dict[str, Tensor]:
        """Return SQuAD's exact match and F1, as fractions."""
        return {name: totals[name] / totals["questions"] for name in ("exact_match", "f1")}

    def predict(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Return each question's answer, its score, and where it starts and ends in the context."""
        return self._answers(_logits(model, batch), batch)

    def _answers(self, logits: Tensor, batch: Any) -> dict[str, Any]:
        """Return the columns `answer`, `score`, `start` and `end`, with a row for each question of `batch`."""
        logits, best = logits.cpu(), []
        for number, question in enumerate(batch["questions"]):
            candidates: dict[str, list[Any]] = {}  # [text, score, start, end], keyed by the text in lower case
            empty_score = 1.0
            for window in np.flatnonzero(batch["owners"] == number):
                spans, empty = self._best_spans(logits[window], batch["spans"][window], int(batch["cls"][window]))
                empty_score = min(empty_score, empty)
                for score, start, end in spans:
                    text = question.context[start:end]
                    candidates.setdefault(text.lower(), [text, 0.0, start, end])[1] += score
            options = [*candidates.values(), ["", empty_score if self.no_answer else -1.0, 0, 0]]
            best.append(max(options, key=lambda option: option[1]))
        return dict(zip(("answer", "score", "start", "end"), map(list, zip(*best, strict=True)), strict=True))

    def _best_spans(self, logits: Tensor, spans: np.ndarray, cls: int) -> tuple[list[tuple[float, int, int]], float]:
        """Return a window's best answers as (score, start, end), and the score of the empty answer.

        `start` and `end` are character offsets in the context. `spans` has those two offsets for each token's word, and
        is negative for a token outside the context. `cls` is the position of the token that stands for "no answer".
        """
        tokens = np.flatnonzero(spans[:, 0] >= 0)
        probabilities = logits[[cls, *tokens.tolist()]].softmax(0)
        scores = probabilities[1:, 0].outer(probabilities[1:, 1]).triu().tril(self.max_answer_length - 1)
        top = scores.flatten().topk(min(_SPANS_PER_WINDOW, scores.numel()))
        best = []
        for score, place in zip(top.values.tolist(), top.indices.tolist(), strict=True):
            first, last = tokens[list(divmod(place, len(tokens)))]
            if score > 0:
                best.append((score, int(spans[first, 0]), int(spans[last, 1])))
        return best, float(probabilities[0].prod())


def _logits(model: nn.Module, batch: Any) -> Tensor:
    """Return the fp32 logits of an answer's start and end, in the shape (windows, tokens, 2).

    Padding is left out of the softmax. Otherwise a window's loss would depend on the other windows of its batch.
    """
    output = model(**batch["inputs"])
    logits = torch.stack([output.start_logits, output.end_logits], 2).float()
    return logits.masked_fill(batch["inputs"]["attention_mask"][..., None] == 0, -torch.inf)
