"""A checkpoint's weights as one file, or as a folder for transformers, timm or peft. Runs in one process, on CPU."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from harness.checkpoint import adapter_folder, hub, model_folder, users_peft
from harness.checkpoint.folder import partial_path
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.naming import Naming
from harness.checkpoint.stored_model import StoredModel
from harness.checkpoint.writing import converted, with_usual_permissions, write_safetensors
from harness.errors import Refusal, listing
from harness.files import replacing

_TORCH_FILES = (".pt", ".pth")


@dataclass(frozen=True)
class Options:
    """Those of `harness export`."""

    dtype: torch.dtype | None = None
    ema: bool = False
    adapter: bool = False
    base: str | None = None


def export(checkpoint: Path, manifest: Manifest, out: Path, options: Options) -> list[str]:
    """Returns remarks for the user."""
    if options.ema and not manifest["ema"]:
        raise Refusal(f"{checkpoint} holds no moving average.", "Leave out --ema, or train with trainer.ema_decay.")
    if options.base and not manifest.get("lora", {}).get("base"):
        raise Refusal(f"{checkpoint} holds its whole model, and needs no base.", "Leave out --base.")
    hub.pin(manifest.get("revisions", {}))
    model = StoredModel(checkpoint, manifest, options.ema, options.base)
    if out.suffix not in _TORCH_FILES and model.objects:
        raise Refusal(f"safetensors cannot hold {listing(model.objects, 3)}: it is not a tensor.", "Name a .pt file.")
    if options.ema and (computed := [name for name in Naming.of(manifest).hidden if name in model.added]):
        raise Refusal(
            f"the model's own hooks computed {listing(computed, 3)} from the plain weights.", "Leave out --ema."
        )
    remarks = []
    if manifest["ema"] and not options.ema:
        remarks.append("The run was validated with its moving average; --ema exports that.")
    is_file, is_users = out.suffix in (".safetensors", *_TORCH_FILES), users_peft.is_in(model, manifest)
    if options.adapter and (is_file or not (is_users or "lora" in manifest)):
        raise Refusal(
            "an adapter is a folder." if is_file else f"{checkpoint} holds no adapter.",
            "Name a folder." if is_file else "Leave out --adapter, or train with lora.rank.",
        )
    if is_file:
        _write_file(model, out, options.dtype)
        return remarks
    with _new_folder(out) as aside:
        if options.adapter and is_users:
            remarks += users_peft.write_adapter(model, manifest, aside, options.dtype)
        elif options.adapter:
            remarks += adapter_folder.write(model, manifest, aside, options.dtype, options.base)
        elif is_users:
            remarks += model_folder.write(*users_peft.merged(model, manifest), aside, options.dtype)
        else:
            remarks += model_folder.write(model, model.aliases, manifest, aside, options.dtype)
    return remarks


def _write_file(model: StoredModel, out: Path, dtype: torch.dtype | None) -> None:
    state = {key: model.added[key] if key in model.added else converted(model, key, dtype) for key in model.shapes}
    tied = {key: state[first] for key, first in model.aliases.items()}
    with replacing(out) as aside:
        if out.suffix == ".safetensors":  # which cannot share storage, and load_state_dict wants every name
            write_safetensors(state | {key: it.clone() for key, it in tied.items()}, aside)
        else:
            with aside.open("wb") as file:
                torch.save(state | tied | dict(model.objects), file)


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """A folder to write to, which becomes `out` only if the block succeeds."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise Refusal(f"{out} is not an empty folder.", "Remove it, or name another.")
    aside = partial_path(out.resolve())
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir(parents=True)
    try:
        yield aside
        for file in (it for it in aside.rglob("*") if it.is_file()):
            with_usual_permissions(file)
        aside.replace(out)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
