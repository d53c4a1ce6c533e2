"""transformers' architectures from a folder, through 2 ranks, to an export: python -m benchmarks.round_trips"""

import os
import sys
import tempfile
from collections import Counter
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import harness
from benchmarks import zoo
from harness.checkpoint.format import manifest
from harness.cli import jobs
from harness.errors import first_line
from harness.export.exporter import ExportOptions, export
from tests.running import on_ranks


def _differing(actual: dict[str, Any], expected: dict[str, Any]) -> list[str]:
    return [
        name
        for name, it in expected.items()
        if name not in actual or not torch.equal(actual[name], it.to(actual[name].dtype))
    ]


def _save(architecture: zoo.Architecture, folder: Path) -> str | None:
    """The model's class, if transformers itself can save and load it."""
    try:
        model = architecture.build()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.normal_()  # so that no two tensors are alike
        model.save_pretrained(folder)
        loaded, problems = type(model).from_pretrained(folder, output_loading_info=True)
        return (
            None
            if any(problems.values()) or _differing(loaded.state_dict(), model.state_dict())
            else type(model).__name__
        )
    except Exception:
        return None


def _outcome(architecture: zoo.Architecture, home: Path) -> str:
    folder, is_main = home / "in", torch.distributed.get_rank() == 0
    name = [_save(architecture, folder) if is_main else None]
    torch.distributed.broadcast_object_list(name)
    if name[0] is None:
        return "not built"
    kind = getattr(transformers, name[0])
    build = partial(kind, kind.config_class.from_pretrained(folder))
    trainer = harness.Trainer(build, engine="fairscale", init={"weights": str(folder)})
    state, path = trainer.state_dict(), trainer.save(home / "run")
    if not is_main:
        return ""
    if wrong := _differing(state, expected := kind.from_pretrained(folder).state_dict()):
        return f"WRONG: loaded {wrong[0]}"
    export(path, manifest.read(path), home / "out", ExportOptions())
    wrong = _differing(kind.from_pretrained(home / "out").state_dict(), expected)
    return f"WRONG: exported {wrong[0]}" if wrong else "right"


def main(patterns: list[str]) -> None:
    counts: Counter[str] = Counter()
    for architecture in zoo.architectures():
        if any(fnmatchcase(architecture.name, f"transformers/{it}") for it in patterns):
            with tempfile.TemporaryDirectory() as home:
                try:
                    outcome = on_ranks(2, _outcome, architecture, Path(home))[0]
                except harness.HarnessError as error:
                    outcome = f"refused: {first_line(Exception(' '.join(str(error).split())))}"
            counts[outcome.partition(":")[0]] += 1
            print(f"{architecture.name}: {outcome}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    jobs.preload()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    from transformers import conversion_mapping, modeling_utils  # noqa: F401  once, and not in each pair of ranks

    main(sys.argv[1:] or ["*"])
