"""Offloading and recomputing activations give plain PyTorch's gradients, or are refused."""

import pytest
import torch
from torch import nn

from harness import Refusal
from tests import habits
from tests.engines.test_habits import STEPS, plain, trainer
from tests.running import assert_close, on_ranks
from tests.toys import Tokens


class Correlates(habits.Net):
    class block(habits.Block):
        def forward(self, x):
            spectrum = torch.fft.rfft(x.repeat(1, 8, 1), dim=1)
            correlation = torch.fft.irfft(spectrum.roll(1, -1) * spectrum.conj(), dim=1)
            return super().forward(x + 0.01 * correlation[:, : x.shape[1]])


class ChangesAKeywordArgument(habits.Net):
    class block(habits.Block):
        def forward(self, x):
            return super().forward(nn.functional.leaky_relu(x, 0.5, inplace=True))

    def body(self, x):
        for block in self.blocks:
            x = block(x=x + 0)
        return x


def trained(kind, **engine):
    job = trainer(kind, {"name": "fsdp2", **engine}, max_steps=STEPS, check_first_step=False)
    job.fit(Tokens())
    return job.state_dict()


def test_an_offloaded_conjugate_stays_a_conjugate():
    state = on_ranks(1, lambda: trained(Correlates, offload_activations=True))[0]
    assert_close(state, plain(Correlates)[1], 1e-4)


def test_a_recomputed_block_may_not_change_a_keyword_argument():
    with pytest.raises(Refusal, match="changes its input in place"):
        on_ranks(1, lambda: trained(ChangesAKeywordArgument, activation_checkpointing=True))
