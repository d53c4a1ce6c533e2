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
from harness.checkpoint.naming import Naming, added_entries
from harness.errors import Refusal, first_line, listing
from harness.files import replacing, write_json

_FILE_BYTES = 5 * 10**9


def export(checkpoint: Path, manifest: Manifest, out: Path, dtype: torch.dtype | None, ema: bool) -> list[str]:
    """Returns remarks for the user."""
    stored = DcpFolder(checkpoint)
    if ema and not manifest["ema"]:
        raise Refusal(f"{checkpoint} holds no moving average.", "Leave out --ema, or train with trainer.ema_decay.")
    aliases = manifest["aliases"]
    own = [key.removeprefix("model.") for key in stored.shapes if key.startswith("model.")]
    # Each key of the model's own state dict, with the name of its tensor.
    keys = {key: aliases.get(name, name) for key, name in Naming.of(manifest).keys([*own, *aliases]).items()}
    first_keys = {name: key for key, name in reversed(keys.items())} | {it: it for it in keys if keys[it] == it}
    added = added_entries(stored, torch.device("cpu"))
    if out.suffix not in (".pt", ".pth") and (
        objects := [key for key, it in added.items() if not isinstance(it, Tensor)]
    ):
        raise Refusal(f"safetensors cannot hold {listing(objects, 3)}: it is not a tensor.", "Name a .pt file.")
    if ema and (computed := [name for name in Naming.of(manifest).hidden if name in added]):
        raise Refusal(
            f"the model's own hooks computed {listing(computed, 3)} from the plain weights.", "Leave out --ema."
        )

    def read(key: str) -> Tensor:
        if key in added:
            return added[key]
        name = keys[key]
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
        width = (dtype or torch.float32).itemsize
        sizes = {
            key: stored.shapes[f"model.{name}"].numel() * width for key, name in keys.items() if first_keys[name] == key
        }
        sizes |= {key: it.nbytes for key, it in added.items()}
        return remarks + _write_folder(out, manifest, sizes, read, dtype or torch.float32)
    state = {key: read(key) for key, name in keys.items() if first_keys[name] == key} | added
    tied = {key: state[first_keys[name]] for key, name in keys.items() if key not in state}
    with replacing(out) as aside:
        if out.suffix == ".safetensors":  # which cannot share storage, and load_state_dict wants every name
            save_file(state | {key: it.clone() for key, it in tied.items()}, aside, {"format": "pt"})
        else:
            with aside.open("wb") as file:
                torch.save(state | tied, file)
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
