"""A sample of what `python -m benchmarks.architectures` runs."""

import pytest

from benchmarks import architectures, zoo
from tests.running import on_ranks

# LayerDrop with a tied head, experts, spectral masks with weight norm, stochastic depth, and torch's checkpointing.
SAMPLE = ["transformers/bart", "transformers/mixtral", "transformers/wav2vec2", "timm/convnext", "torchvision/densenet"]


@pytest.mark.usually("transformers/mixtral", "torchvision/densenet")
@pytest.mark.parametrize("name", SAMPLE)
def test_it_trains_as_in_plain_pytorch_on_every_engine(name):
    [architecture] = [it for it in zoo.architectures() if it.name == name]
    assert on_ranks(2, architectures.judge, architecture) == ["right", "right"]
