"""A sample of what `python -m benchmarks.architectures` runs."""

import pytest

from benchmarks import architectures, parallel, zoo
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
    [architecture] = [
        known for known in zoo.architectures() if known.name == f"{library}/{MODEL_TYPES.get(family, family)}"
    ]
    return on_ranks(2, architectures.judge, architecture)


@pytest.mark.usually("torchvision/densenet")
@pytest.mark.parametrize("name", SAMPLE)
def test_it_trains_as_in_plain_pytorch_on_every_engine(name):
    assert verdicts(name) == ["right", "right"]


@pytest.mark.usually("transformers/llama", "transformers/mixtral")
@pytest.mark.parametrize("name", NATIVE)
def test_each_family_that_auto_takes_for_static_trains_natively_as_in_plain_pytorch(name):
    assert verdicts(name) == ["right, and natively too"] * 2


DECODERS = "apertus arcee cohere cohere2 exaone4 gemma gemma2 gemma3_text glm glm4 granite helium llama "
DECODERS += "llama4_text mistral mixtral olmo olmo2 olmoe phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 starcoder2"
MIXERS = ["mamba", "qwen3_next"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("option", ["tp_size", "cp_size"])
def test_decoders_have_the_right_gradients_or_are_refused(option):
    known = {architecture.name.removeprefix("transformers/"): architecture for architecture in zoo.architectures()}
    names = DECODERS.split() + MIXERS
    found = dict(zip(names, parallel.verdicts([known[name] for name in names], option), strict=True))
    assert {name: verdict for name, verdict in found.items() if not verdict.startswith(("right", "refused"))} == {}
    assert list(found.values()).count("right") >= 24, found
    assert option == "tp_size" or all("mixes tokens outside attention" in found[name] for name in MIXERS)
