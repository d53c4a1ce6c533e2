"""Scores generated texts against their references, with the usual libraries or with the user's own functions."""

import importlib.util
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from harness.config import targets
from harness.errors import Refusal, suggest
from harness.liveness import heartbeat

Scorer = Callable[[list[str], list[str]], Any]  # takes the generated texts and the references
_ROUGE = ("rouge1", "rouge2", "rougeL")
# rouge-score's own tokenizer keeps only ASCII letters and digits, so most languages would score 0. This pattern finds
# the same words in ASCII text, keeps other alphabets, and treats each Chinese or Japanese character as a word.
_WORD = r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+"


def _exact_match(texts: list[str], references: list[str]) -> float:
    return sum(text == reference for text, reference in zip(texts, references, strict=True)) / len(texts)


def _rouge(texts: list[str], references: list[str]) -> dict[str, float]:
    import regex  # Unlike `re`, it counts combining marks, such as Hindi's vowel signs, as parts of a word.
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(_ROUGE, tokenizer=SimpleNamespace(tokenize=lambda text: regex.findall(_WORD, text.lower())))
    totals = dict.fromkeys(_ROUGE, 0.0)
    for text, reference in zip(texts, references, strict=True):
        heartbeat()
        for name, score in scorer.score(reference, text).items():
            totals[name] += score.fmeasure
    return {name: total / len(texts) for name, total in totals.items()}


def _bleu(texts: list[str], references: list[str]) -> float:
    import sacrebleu

    return sacrebleu.corpus_bleu(texts, [references], force=True).score


def _wer(texts: list[str], references: list[str]) -> float:
    import jiwer

    # jiwer splits words only at spaces, and not at line breaks.
    references, texts = ([" ".join(text.split()) for text in side] for side in (references, texts))
    return jiwer.wer(references, texts)


def _normalized_wer(texts: list[str], references: list[str]) -> float:
    import jiwer

    normalize = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    return _wer(normalize(texts), normalize(references))


def _cer(texts: list[str], references: list[str]) -> float:
    import jiwer

    return jiwer.cer(references, texts)


# Each built-in metric's function, and the library that the function imports.
_BUILT_IN: dict[str, tuple[Scorer, str | None]] = {
    "exact_match": (_exact_match, None),
    "rouge": (_rouge, "rouge_score"),
    "bleu": (_bleu, "sacrebleu"),
    "wer": (_wer, "jiwer"),
    "normalized_wer": (_normalized_wer, "jiwer"),
    "cer": (_cer, "jiwer"),
}


class TextMetrics:
    """The metrics that score generated texts. `wanted` is the value of `task.text_metrics`.

    Each item of `wanted` is a built-in metric's name, a function, or a function's dotted name. A function takes two
    lists: the generated texts and the references. It returns either a number, which is logged under the function's
    name, or a dict of numbers.

    Attributes:
        names: The names that `compute` returns. It is None if there is a function of the user's, whose names cannot be
            known in advance.

    Raises:
        Refusal: A name is unknown, or a metric's library is not installed.
    """

    def __init__(self, wanted: Any) -> None:
        self._scorers: list[tuple[str, Scorer]] = []
        items = [wanted] if isinstance(wanted, str) or callable(wanted) else list(wanted)
        for item in items:
            if callable(item):
                name, scorer = getattr(item, "__name__", type(item).__name__), item
            elif "." in str(item):
                name, scorer = str(item).rpartition(".")[2], targets.locate(str(item), "task.text_metrics")
            elif item not in _BUILT_IN:
                raise Refusal(f"task.text_metrics has {item!r}, which is no metric.", suggest(str(item), _BUILT_IN))
            else:
                name, (scorer, library) = item, _BUILT_IN[item]
                if library and not importlib.util.find_spec(library):
                    cure = "Install the text extra, or set task.text_metrics=[exact_match]."
                    raise Refusal(f"the text metric {item} needs {library}.", cure)
            if (name, scorer) not in self._scorers:
                self._scorers.append((name, scorer))
        is_known = all(isinstance(item, str) and item in _BUILT_IN for item in items)
        self.names = [name for item in items for name in (_ROUGE if item == "rouge" else (item,))] if is_known else None

    def compute(self, texts: list[str], references: list[str]) -> dict[str, float]:
        """Return the scores of all generated `texts` against their `references`.

        Raises:
            Refusal: A score is not a number, or two scores have the same name.
        """
        metrics = {}
        for name, scorer in self._scorers:
            result = scorer(list(texts), list(references))
            for key, value in result.items() if isinstance(result, Mapping) else [(name, result)]:
                if str(key) in metrics:
                    cure = "Rename one function, or have it return a dict with another key."
                    raise Refusal(f"two of task.text_metrics are both called {key}.", cure)
                try:
                    metrics[str(key)] = float(value)
                except (TypeError, ValueError):
                    cure = "Return a number, or a dict of numbers."
                    raise Refusal(f"the text metric {key} is not a number: {str(value)[:60]}.", cure) from None
        return metrics
