"""A checkpoint's weights as one file, or as a folder for transformers. Runs in one process, on CPU."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from harness.checkpoint.dcp import DcpFolder
from harness.checkpoint.folder import partial_path
from harness.checkpoint.manifest import Manifest
from harness.errors import Refusal, first_line
from harness.files import replacing, write_json

_FILE_BYTES = 5 * 10**9


def export(checkpoint: Path, manifest: Manifest, out: Path, dtype: torch.dtype | None, ema: bool) -> list[str]:
    """Returns remarks for the user."""
    stored = DcpFolder(checkpoint)
    if ema and not manifest["ema"]:
        raise Refusal(f"{checkpoint} holds no moving average.", "Leave out --ema, or train with trainer.ema_decay.")
    aliases = manifest["aliases"]
    names = [key.removeprefix("model.") for key in stored.shapes if key.startswith("model.")]
    names = [name for name in names if name not in aliases]

    def read(name: str) -> Tensor:
        values = stored.tensor(f"ema.{name}" if ema and f"ema.{name}" in stored.shapes else f"model.{name}")
        if dtype is None or not values.is_floating_point():
            return values
        if (values.to(dtype).isinf() & values.isfinite()).any():
            raise Refusal(f"{name} holds values too large for {dtype}.", "Use --dtype bf16 or fp32.")
        return values.to(dtype)

    remarks = []
    if manifest["ema"] and not ema:
        remarks.append("The run was validated with its moving average; --ema exports that.")
    if out.suffix not in (".safetensors", ".pt", ".pth"):
        sizes = {name: stored.shapes[f"model.{name}"].numel() * (dtype or torch.float32).itemsize for name in names}
        return remarks + _write_folder(out, manifest, sizes, read, dtype or torch.float32)
    state = {name: read(name) for name in names}
    with replacing(out) as aside:
        if out.suffix == ".safetensors":  # which cannot share storage, and load_state_dict wants every name
            save_file(state | {alias: state[name].clone() for alias, name in aliases.items()}, aside, {"format": "pt"})
        else:
            with aside.open("wb") as file:
                torch.save(state | {alias: state[name] for alias, name in aliases.items()}, file)
    return remarks


def _write_folder(
    out: Path, manifest: Manifest, sizes: dict[str, int], read: Callable[[str], Tensor], dtype: torch.dtype
) -> list[str]:
    config = manifest.get("transformers_config")
    if config is None:
        raise Refusal("only a transformers model exports to a folder.", f"Name a file, such as {out}.safetensors.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise Refusal(f"{out} is not an empty folder.", "Remove it, or name another.")
    groups: list[list[str]] = [[]]
    for name, size in sizes.items():
        if groups[-1] and sum(sizes[other] for other in groups[-1]) + size > _FILE_BYTES:
            groups.append([])
        groups[-1].append(name)
    aside = partial_path(out.resolve())
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir(parents=True)
    try:
        files = {}
        for number, group in enumerate(groups, start=1):
            file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if len(groups) > 1 else "model.safetensors"
            save_file({name: read(name) for name in group}, aside / file, {"format": "pt"})
            files.update(dict.fromkeys(group, file))
        if len(groups) > 1:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
            write_json(aside / "model.safetensors.index.json", index)
        if classes := manifest.get("classes"):
            config = config | {"id2label": dict(enumerate(classes)), "label2id": {c: i for i, c in enumerate(classes)}}
        write_json(aside / "config.json", config | {"dtype": str(dtype).removeprefix("torch.")})
        remarks = _save_tokenizer(manifest.get("config", {}).get("data", {}).get("tokenizer"), aside)
        aside.replace(out)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
    return remarks


def _save_tokenizer(name: str | None, folder: Path) -> list[str]:
    if name in (None, "bytes"):
        return []
    try:
        from transformers import AutoTokenizer

        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    except (ImportError, OSError, ValueError) as error:
        return [f"The tokenizer {name} is not included: {first_line(error)}"]
    return []
