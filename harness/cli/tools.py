"""The commands that take no config: export, inspect and report."""

import argparse
import json
from pathlib import Path
from typing import Any

from harness.checkpoint import downloads, folder, inputs, manifest, remote, trust
from harness.errors import Refusal
from harness.reporting.tables import as_text, metrics_line, number


def run(command: str, arguments: list[str]) -> int:
    """Run one of these commands, and return its exit status."""
    handler = {"export": _export, "inspect": _inspect, "report": _report}[command]
    handler(argparse.ArgumentParser(f"harness {command}", description=handler.__doc__), arguments)
    return 0


def _add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint, a run folder, or the URL of a mirror")
    parser.add_argument("--which", choices=("latest", "best"), default="latest", help="of a run folder (latest)")


def _local(options: argparse.Namespace) -> tuple[Path, str]:
    """The path and `which`; of a URL, those of the copy that is downloaded."""
    if remote.is_url(options.path):
        return downloads.checkpoint(options.path, options.which, folder.print_warning).path, "latest"
    return Path(options.path), options.which


def _export(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Write a checkpoint's full weights under the model's own names."""
    _add_checkpoint(parser)
    parser.add_argument("out", type=Path, help="OUT.safetensors, OUT.pt, or a folder for transformers or timm")
    names = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
    parser.add_argument("--dtype", choices=(*names, *names.values()), help="of the floating-point tensors (as stored)")
    parser.add_argument("--ema", action="store_true", help="the moving average instead of the weights")
    parser.add_argument(
        "--adapter", action="store_true", help="of a LoRA run: a folder for peft, and not the merged model"
    )
    parser.add_argument("--base", metavar="PATH", help="where a LoRA run's base is now, if it has moved")
    parser.add_argument(
        "--trust", action="store_true", help="let someone else's checkpoint call the code that it names"
    )
    options = parser.parse_args(arguments)
    trust.trust_all(options.trust)
    path, content = folder.choose(*_local(options), manifest.verify)
    inputs.require_none(options.out, inputs.read_by(content), {"--base": options.base})

    import torch
    from safetensors import SafetensorError

    from harness.checkpoint.export import Options, export

    dtype = getattr(torch, names.get(options.dtype, options.dtype)) if options.dtype else None
    try:
        remarks = export(path, content, options.out, Options(dtype, options.ema, options.adapter, options.base))
    except (OSError, SafetensorError) as error:
        raise Refusal(f"cannot write {options.out}: {error}.", "Name another place.") from None
    print(f"wrote {options.out} from {path}", *remarks, sep="\n")


def _inspect(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Describe a checkpoint and verify its checksums."""
    _add_checkpoint(parser)
    parser.add_argument("--tensors", action="store_true", help="list every tensor too")
    parser.add_argument("--json", action="store_true", help="print the manifest instead")
    options = parser.parse_args(arguments)
    given, which = _local(options)
    path = folder.candidates(given)[0]  # not the last sound one: damage is what this command is to show
    path = folder.choose(given, "best", manifest.read)[0] if which == "best" else path
    content = manifest.verify(path)
    if options.json:
        print(json.dumps(content, indent=2))
        return
    progress, files = content["progress"], content["files"]
    target = content.get("config", {}).get("model", {}).get("_target_", "")
    average = ", with a moving average" if content["ema"] else ""
    facts = {
        "checkpoint": f"{path} (format version {content['format_version']})",
        "step": f"{progress['step']}, with {progress['epoch']} epoch(s) and {progress['offset']} sample(s) done",
        "model": f"{target} {content['parameters']:,} parameters".strip() + average,
        "lora": "lora" in content and _lora_line(content["lora"]),
        "optimizer": content["optimizer"]["class"],
        "written by": f"{content['engine']}, {content['precision']}, {content['world_size']} rank(s) on "
        f"{content['device']}, torch {content['versions']['torch']}",
        "metrics": metrics_line(progress["metrics"])
        and f"{metrics_line(progress['metrics'])} (step {progress['validated_step']})",
        "best": progress["best_step"]
        and f"{progress['monitor']} {number(progress['best_value'])} at step {progress['best_step']}",
        "checksums": f"ok: {len(files)} files, {sum(file['bytes'] for file in files.values()) / 2**20:,.1f} MiB",
    }
    print("\n".join(f"{name:<12}{text}" for name, text in facts.items() if text))
    if options.tensors:
        from harness.checkpoint.dcp import DcpFolder

        stored = DcpFolder(path)
        rows = [[key, str(list(shape)), str(stored.dtypes[key])] for key, shape in sorted(stored.shapes.items())]
        print(as_text(["tensor", "shape", "type"], rows))


def _lora_line(lora: dict[str, Any]) -> str:
    base = lora["base"]
    if not base:
        return f"rank {lora['rank']}; the checkpoint holds the base too"
    revision = f" at {base['revision']}" if base["revision"] else ""
    return f"rank {lora['rank']}, on {base['source']}{revision} (checksum {base['checksum']})"


def _report(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Rank the runs in a folder by their monitored metric."""
    parser.add_argument("folder", type=Path, help="a sweep's folder, or any folder of runs")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the table as CSV")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write it, with the means over seeds, as JSON")
    options = parser.parse_args(arguments)

    from harness.cli.sweeps import report
    from harness.reporting import sweep

    runs = sweep.rank(sweep.find_runs(options.folder))
    if not runs:
        raise Refusal(f"{options.folder} holds no run: there is no summary.json below it.", "Name a sweep's folder.")
    for path in filter(None, (options.csv, options.json)):
        inputs.require_none(path, *(sweep.config_of(run.folder) for run in runs))
    for path, as_json in ((options.csv, False), (options.json, True)):
        try:
            if path:
                sweep.write(runs, path, as_json)
        except OSError as error:
            raise Refusal(f"cannot write {path}: {error.strerror}.", "Name another file.") from None
    print(report(runs, options.folder))
