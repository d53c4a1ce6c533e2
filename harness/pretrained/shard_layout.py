"""Working out what fairscale's shards hold, if the run saved its `local_state_dict()` without the metadata.

The state dict's keys show how the model was wrapped. An FSDP wrapper that flattens its parameters has the key
`PATH.flat_param_0`. That tensor is the concatenation of the parameters of the module at PATH, in their order. It leaves
out the parameters that belong to another wrapper inside the module. A wrapper that does not flatten keeps each
parameter's own key. In both cases, each tensor is cut into shards of equal size, and the last ranks' shards are padded
with zeros.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from harness.engines.layout import ParamInfo
from harness.errors import Refusal, listing

_FLAT = "flat_param_0"
_CURE = "Name every rank's file, and build the model exactly as the script did."


def are_shards(states: list[dict[str, Any]], params: list[ParamInfo]) -> bool:
    """Return whether the files' `states` are the shards of a fairscale run, for a model with these `params`."""
    if any("flat_param" in key for key in states[0]):
        return True
    if len(states) == 1 or any(state.keys() != states[0].keys() for state in states):
        return False
    shapes = {name: param.shape for param in params for name in param.names}
    return any(
        value.dim() == 1 and value.numel() < shapes[key].numel() for key, value in states[0].items() if key in shapes
    )


def infer_metadata(states: list[dict[str, Any]], params: list[ParamInfo], location: str) -> list[dict[str, Any]]:
    """Return each rank's `local_metadata_dict()`, with only the fields that the harness reads.

    Args:
        states: Each rank's `local_state_dict()`, in rank order.
        params: The parameters of the model that was wrapped.
        location: Where the files are, for messages.

    Raises:
        Refusal: The shards do not have the sizes that this model would give on this many ranks.
    """
    if any(state.keys() != states[0].keys() for state in states):
        raise Refusal(f"the files of {location} hold different tensors.", "Name the files of one checkpoint.")
    held = _contents(states[0], params, location)
    buffers = states[0].keys() - held.keys() - {name for param in params for name in param.names}
    metadata: list[dict[str, Any]] = [{"param_metadata": [], "buffer_names": buffers} for _ in states]
    for key, members in held.items():
        total, shards = sum(param.shape.numel() for param in members.values()), [state[key] for state in states]
        size, path = shards[0].numel(), key.removesuffix(_FLAT).rstrip(".") if key.endswith(_FLAT) else ""
        # If a wrapper's process group had only one rank, nothing is sharded, and each file has the whole tensor.
        is_sharded = size == -(-total // len(states))
        paddings = [size - min(size, max(0, total - rank * size)) if is_sharded else 0 for rank in range(len(states))]
        if not (is_sharded or size == total) or any(map(_lacks_padding, shards, paddings)):
            cause = (
                f"{key} in {location} is not a shard of {listing(members, 3)}, which have {total:,} values: "
                f"each of the {len(states)} file(s) has {size:,}."
            )
            raise Refusal(cause, _CURE)
        prefix = f"{path}." if path else ""
        described = {
            "names": [name.removeprefix(prefix) for name in members],
            "shapes": [param.shape for param in members.values()],
            "numels": [param.shape.numel() for param in members.values()],
        }
        for of_rank, padding in zip(metadata, paddings, strict=True):
            backing = {key.removeprefix(prefix): described | {"padding": padding}}
            of_rank["param_metadata"].append(
                {"fsdp_path": path, "no_broadcast_optim_state": not is_sharded, "params": backing}
            )
    return metadata


def _contents(state: Mapping[str, Any], params: list[ParamInfo], location: str) -> dict[str, dict[str, ParamInfo]]:
    """Return the parameters that each key of `state` holds, by name and in order.

    An example is `{"fc.flat_param_0": {"fc.weight": ..., "fc.bias": ...}}`. The keys of buffers are left out.
    """
    if others := [key for key in state if "flat_param" in key and not key.endswith(_FLAT)]:
        raise Refusal(
            f"{location} has the tensor {others[0]}, whose layout cannot be worked out without fairscale's metadata.",
            "Save each rank's local_metadata_dict() with its shard.",
        )
    prefixes = [key.removesuffix(_FLAT) for key in state if key.endswith(_FLAT)]
    held: dict[str, dict[str, ParamInfo]] = {prefix + _FLAT: {} for prefix in prefixes}
    for param in params:
        if own := [name for name in param.names if name in state]:
            held[own[0]] = {own[0]: param}
            continue
        for name in param.names:
            innermost = max(filter(name.startswith, prefixes), key=len, default=None)
            if innermost is not None and not any(param is other for other in held[innermost + _FLAT].values()):
                held[innermost + _FLAT][name] = param
    if empty := [key for key, members in held.items() if not members]:
        raise Refusal(f"{location} has {empty[0]}, but the model has no parameters there.", _CURE)
    return held


def _lacks_padding(shard: Tensor, padding: int) -> bool:
    """Return whether `shard` has a nonzero value among its last `padding` values, which should all be zeros.

    That happens, for example, if the files are not in rank order.
    """
    return bool(padding and shard.reshape(-1)[-padding:].any())
