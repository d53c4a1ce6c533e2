"""The commands that take no config: export, inspect and report. Each handler's docstring is its `--help` text."""

import argparse
import json
from pathlib import Path
from typing import Any

from harness.checkpoint import folder, inputs, trust
from harness.checkpoint.format import manifest
from harness.checkpoint.remote import downloads, remote_storage
from harness.errors import Refusal
from harness.reporting.tables import format_metrics, format_number, format_table


def run(command: str, arguments: list[str]) -> int:
    """Run `command`, which is export, inspect or report, with its `arguments`, and return the exit status."""
    handler = {"export": _export, "inspect": _inspect, "report": _report}[command]
    handler(argparse.ArgumentParser(f"harness {command}", description=handler.__doc__), arguments)
    return 0


def _add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint, a run folder, or the URL of a mirror")
    parser.add_argument(
        "--which",
        choices=("latest", "best"),
        default="latest",
        help="which checkpoint of a run folder (default: latest)",
    )


def _local_checkpoint(options: argparse.Namespace) -> tuple[Path, str]:
    """Return the local path of the checkpoint or run that the options name, and the choice "latest" or "best" there.

    If the options name a URL, the chosen checkpoint is downloaded first, and the path is that of the download.
    """
    if remote_storage.is_url(options.path):
        return downloads.fetch_checkpoint(options.path, options.which, folder.print_warning).path, "latest"
    return Path(options.path), options.which


def _export(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Write a checkpoint's full weights under the model's own names."""
    _add_checkpoint_arguments(parser)
    parser.add_argument("out", type=Path, help="OUT.safetensors, OUT.pt, or a folder for transformers or timm")
    names = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
    parser.add_argument(
        "--dtype", choices=(*names, *names.values()), help="the type of the floating-point tensors (default: as stored)"
    )
    parser.add_argument(
        "--ema", action=argparse.BooleanOptionalAction, help="write the moving average (default: if the run kept one)"
    )
    parser.add_argument(
        "--adapter", action="store_true", help="for a LoRA run, write a folder for peft instead of the merged model"
    )
    parser.add_argument("--base", metavar="PATH", help="where a LoRA run's base is now, if it has moved")
    parser.add_argument(
        "--trust", action="store_true", help="let someone else's checkpoint call the code that it names"
    )
    options = parser.parse_args(arguments)
    trust.trust_all(options.trust)
    path, content = folder.choose(*_local_checkpoint(options), manifest.verify)
    inputs.require_safe_output(options.out, inputs.input_settings(content), {"--base": options.base})

    import torch
    from safetensors import SafetensorError

    from harness.export.exporter import ExportOptions, export

    dtype = getattr(torch, names.get(options.dtype, options.dtype)) if options.dtype else None
    try:
        remarks = export(path, content, options.out, ExportOptions(dtype, options.ema, options.adapter, options.base))
    except (OSError, SafetensorError) as error:
        raise Refusal(f"cannot write {options.out}: {error}.", "Name another place.") from None
    print(f"wrote {options.out} from {path}", *remarks, sep="\n")


def _inspect(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Describe a checkpoint and verify its checksums."""
    _add_checkpoint_arguments(parser)
    parser.add_argument("--tensors", action="store_true", help="list every tensor too")
    parser.add_argument("--json", action="store_true", help="print the manifest instead")
    options = parser.parse_args(arguments)
    given, which = _local_checkpoint(options)
    path = folder.choose(given, "best", manifest.read)[0] if which == "best" else folder.candidates(given)[0]
    content = manifest.verify(path)
    if options.json:
        print(json.dumps(content, indent=2))
        return
    progress, files = content["progress"], content["files"]
    target = content.get("config", {}).get("model", {}).get("_target_", "")
    average = ", with a moving average" if content["ema"] else ""
    metrics = format_metrics(progress["metrics"])
    facts = {
        "checkpoint": f"{path} (format version {content['format_version']})",
        "step": f"{progress['step']}, with {progress['epoch']} epoch(s) and {progress['offset']} sample(s) done",
        "model": f"{target} {content['parameters']:,} parameters".strip() + average,
        "lora": "lora" in content and _lora_line(content["lora"]),
        "optimizer": content["optimizer"]["class"],
        "written by": f"{content['engine']}, {content['precision']}, {content['world_size']} rank(s) on "
        f"{content['device']}, torch {content['versions']['torch']}",
        "metrics": metrics and f"{metrics} (step {progress['validated_step']})",
        "best": progress["best_step"]
        and f"{progress['monitor']} {format_number(progress['best_value'])} at step {progress['best_step']}",
        "checksums": f"ok: {len(files)} files, {sum(file['bytes'] for file in files.values()) / 2**20:,.1f} MiB",
    }
    print("\n".join(f"{name:<12}{text}" for name, text in facts.items() if text))
    if options.tensors:
        from harness.checkpoint.format.dcp import DcpFolder

        stored = DcpFolder(path)
        rows = [[key, str(list(shape)), str(stored.dtypes[key])] for key, shape in sorted(stored.shapes.items())]
        print(format_table(["tensor", "shape", "type"], rows))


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
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write it as JSON, with the means over seeds")
    options = parser.parse_args(arguments)

    from harness.cli.sweeps import report
    from harness.reporting import sweep

    runs = sweep.rank(sweep.find_runs(options.folder))
    if not runs:
        raise Refusal(f"{options.folder} holds no run: there is no summary.json below it.", "Name a sweep's folder.")
    for path in filter(None, (options.csv, options.json)):
        inputs.require_safe_output(path, *(sweep.config_of(run.folder) for run in runs))
    for path, as_json in ((options.csv, False), (options.json, True)):
        try:
            if path:
                sweep.write(runs, path, as_json)
        except OSError as error:
            raise Refusal(f"cannot write {path}: {error.strerror}.", "Name another file.") from None
    print(report(runs, options.folder))
