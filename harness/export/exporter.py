"""Exporting a checkpoint's weights as one file, or as a folder for transformers, timm or peft.

An export runs in one process, on the CPU. Its output appears only once it is complete.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from harness.checkpoint.folder import partial_path
from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.format.naming import Naming
from harness.errors import Refusal, listing
from harness.export import adapter_folder, model_folder, users_peft
from harness.export.tensor_files import cast, write_safetensors
from harness.files import atomic_write
from harness.pretrained import hub
from harness.pretrained.stored_model import StoredModel

_TORCH_SUFFIXES = (".pt", ".pth")


@dataclass(frozen=True)
class ExportOptions:
    """The options of `harness export`.

    Attributes:
        dtype: The dtype of the floating-point tensors. None keeps the stored one.
        ema: Whether to export the moving average. With None, it is exported if the run has kept one.
        adapter: Whether to export only the adapters, instead of the merged model.
        base: Where the weights of a LoRA run's base model are now, if they have moved.
    """

    dtype: torch.dtype | None = None
    ema: bool | None = None
    adapter: bool = False
    base: str | None = None


def export(checkpoint: Path, manifest: Manifest, out: Path, options: ExportOptions) -> list[str]:
    """Export the `checkpoint`, which has this `manifest`, as `options` say. Return remarks for the user.

    `out` is a file if it ends in .safetensors, .pt or .pth, and otherwise a folder.

    Raises:
        Refusal: The options do not suit the checkpoint, or the output would not load as the trained model.
    """
    if options.ema and not manifest["ema"]:
        raise Refusal(f"{checkpoint} holds no moving average.", "Leave out --ema, or train with trainer.ema_decay.")
    if options.base and not manifest.get("lora", {}).get("base"):
        raise Refusal(f"{checkpoint} holds its whole model, and needs no base.", "Leave out --base.")
    hub.pin(manifest.get("revisions", {}))
    ema = bool(manifest["ema"]) and options.ema is not False
    model = StoredModel(checkpoint, manifest, ema, options.base)
    if out.suffix not in _TORCH_SUFFIXES and model.objects:
        raise Refusal(f"safetensors cannot hold {listing(model.objects, 3)}: it is not a tensor.", "Name a .pt file.")
    remarks = []
    if ema:
        if computed := [name for name in Naming.of(manifest).hidden if name in model.added]:
            raise Refusal(
                f"the moving average cannot be exported, because the model's state-dict hooks made the saved "
                f"{listing(computed, 3)} from the weights that are not averaged.",
                "Add --no-ema.",
            )
        remarks.append("This is the moving average, which the run validated; --no-ema exports the plain weights.")

    if out.suffix in (".safetensors", *_TORCH_SUFFIXES):
        if options.adapter:
            raise Refusal("an adapter is a folder.", "Name a folder.")
        _write_file(model, out, options.dtype)
        return remarks
    is_users_peft = users_peft.is_in(model, manifest)
    if options.adapter and not (is_users_peft or "lora" in manifest):
        raise Refusal(f"{checkpoint} holds no adapter.", "Leave out --adapter, or train with lora.rank.")
    with _new_folder(out) as folder:
        if options.adapter and is_users_peft:
            remarks += users_peft.write_adapter(model, manifest, folder, options.dtype)
        elif options.adapter:
            remarks += adapter_folder.write(model, manifest, folder, options.dtype, options.base)
        elif is_users_peft:
            remarks += users_peft.write_merged(model, manifest, folder, options.dtype)
        else:
            remarks += model_folder.write(model, model.aliases, manifest, folder, options.dtype)
    return remarks


def _write_file(model: StoredModel, out: Path, dtype: torch.dtype | None) -> None:
    """Write the state dict, with a tied tensor under each of its keys, since `load_state_dict` wants them all."""
    if model.untied:
        cause = (
            f"{listing(model.untied, 3)} has an adapter and is tied to another weight, so one file cannot hold both."
        )
        raise Refusal(cause, "A transformers model can be exported to a folder, which unties the two.")
    state = {key: cast(key, model.tensor(key), dtype) for key in model.shapes}
    tied = {alias: state[key] for alias, key in model.aliases.items()}
    with atomic_write(out) as path:
        if out.suffix == ".safetensors":  # this format cannot share storage
            write_safetensors(state | {alias: values.clone() for alias, values in tied.items()}, path)
        else:
            with path.open("wb") as file:
                torch.save(state | tied | dict(model.objects), file)


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """Yield a folder to write to, which becomes `out` only if the block succeeds."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise Refusal(f"{out} is not an empty folder.", "Remove it, or name another.")
    folder = partial_path(out.resolve())
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
        folder.replace(out)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
