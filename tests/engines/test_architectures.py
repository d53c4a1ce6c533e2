"""A sample of what `python -m benchmarks.architectures` runs."""

import pytest

from benchmarks import architectures, zoo
from harness.engines.native import static
from tests.running import on_ranks

# LayerDrop with a tied head, spectral masks with weight norm, and torch's checkpointing.
SAMPLE = ["transformers/m2m_100", "transformers/wav2vec2", "torchvision/densenet"]
NATIVE = [f"{library}/{name}" for library in ("transformers", "timm") for name in static.FAMILIES[library].split()]
NATIVE += [f"torchvision/{name}" for name in ("resnet", "convnext", "swin", "efficientnet_b0", "regnet_x_400mf")]
NATIVE += ["torchvision/mobilenet_v2", "torchvision/mobilenet_v3_small"]
MODEL_TYPES = {"deberta_v2": "deberta-v2", "xlm_roberta": "xlm-roberta", "gemma3": "gemma3_text"}


def verdicts(name):
    library, _, family = name.partition("/")
    [architecture] = [it for it in zoo.architectures() if it.name == f"{library}/{MODEL_TYPES.get(family, family)}"]
    return on_ranks(2, architectures.judge, architecture)


@pytest.mark.usually("torchvision/densenet")
@pytest.mark.parametrize("name", SAMPLE)
def test_it_trains_as_in_plain_pytorch_on_every_engine(name):
    assert verdicts(name) == ["right", "right"]


@pytest.mark.usually("transformers/llama", "transformers/mixtral")
@pytest.mark.parametrize("name", NATIVE)
def test_each_family_that_auto_takes_for_static_trains_natively_as_in_plain_pytorch(name):
    assert verdicts(name) == ["right, and natively too"] * 2
