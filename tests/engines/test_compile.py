"""engine.compile: what it reaches, and what it tells."""

import functools
from types import SimpleNamespace

import pytest
import torch
import transformers
from harness.models.gpt import GPT
from torch import nn

from harness import Trainer
from harness.engines.transforms.compilation import outside_units
from harness.tasks.deferred_logits import SMALLEST_VOCABULARY
from harness.training.trainer import components_of
from tests import toys
from tests.running import ON_DEMAND, assert_close, on_ranks


def recording_graphs():
    """The real tracer, without the code generation that takes most of the time. Returns each graph's text."""
    graphs = []

    def backend(graph, _inputs, options=None):
        graphs.append(graph.code)
        return graph.forward

    torch.compile = functools.partial(torch.compile, backend=backend)
    return graphs


def tokens(length, words):
    rows = torch.randint(words, (4, length + 1), generator=torch.Generator().manual_seed(length))
    return rows[:, :-1], rows[:, 1:].masked_fill(rows[:, 1:] % 5 == 0, -100)


def trained(words, lengths, **engine):
    model, task = functools.partial(GPT, words, 32, 2, 16, 2), {"_target_": "harness.tasks.causal_lm.CausalLM"}
    job = Trainer(model, task | {"label_smoothing": 0.1}, functools.partial(torch.optim.SGD, lr=0.1), engine=engine)
    return job, [job.step(tokens(length, words)).loss for length in lengths]


@pytest.mark.parametrize(("words", "loss"), [(64, "cross_entropy"), (SMALLEST_VOCABULARY, "log_softmax")])
def test_the_embedding_head_and_loss_are_compiled_and_a_new_shape_is_reported(words, loss):
    def run():
        graphs, lengths = recording_graphs(), [8, 8, 8, 6, 6]
        (plain, expected), (job, losses) = (
            trained(words, lengths, name="fsdp2", compile=compiles) for compiles in (False, True)
        )
        assert losses == pytest.approx(expected, abs=1e-5)
        assert_close(job.state_dict(), plain.state_dict())
        return graphs, components_of(job).engine.notes, components_of(job).engine.compiler.recompilations

    graphs, notes, count = on_ranks(2, run)[0]
    alone = [graph for graph in graphs if "attention" not in graph]
    for operation in ("embedding", "layer_norm", loss):
        assert any(operation in graph for graph in alone), operation
    assert any("linear" in graph for graph in alone) == (words < SMALLEST_VOCABULARY), "a large head stays in chunks"
    (note,) = [note for note in notes if "recompiled" in note]
    assert note.startswith("step 4 recompiled tokens, blocks_0") and "expected 8, actual 6" in note
    assert count == len(graphs) // 2


class Counting(nn.Linear):
    def forward(self, inputs):
        self.name = getattr(self, "name", "") + "x"
        return super().forward(inputs) / len(self.name)


def test_code_that_torch_has_given_up_on_is_named():
    def run():
        recording_graphs()
        torch._dynamo.config.recompile_limit = 8  # torch's default, which importing timm's optimizers raises
        job = Trainer(lambda: Counting(3, 2), engine={"name": "ddp", "compile": True})
        for _ in range(12):
            job.step((torch.ones(2, 3), torch.tensor([0, 1])))
        return components_of(job).engine.notes

    notes = on_ranks(1, run)[0]
    assert sum("recompiled model" in note for note in notes) == 5
    assert sum(note.startswith("model has been compiled as often as torch allows") for note in notes) == 1


def test_the_largest_modules_beside_the_units_are_taken_but_a_head_stays_apart():
    config = transformers.BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=2, num_attention_heads=1)
    model = transformers.BertForMaskedLM(config)
    names = {module: name for name, module in model.named_modules()}
    found = outside_units(model, list(model.bert.encoder.layer))
    assert [names[module] for module in found] == [
        "bert.embeddings",
        "cls.predictions.transform",
        "cls.predictions.decoder",
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_generated_code_gives_the_same_chunked_loss(precision):
    def run(compiles):
        model = functools.partial(GPT, SMALLEST_VOCABULARY, 32, 1, 16, 2)
        settings = {"engine": {"compile": compiles}, "precision": {"name": precision, "init_scale": 256}}
        job = Trainer(model, "causal_lm", functools.partial(torch.optim.SGD, lr=0.1), **settings)
        return [
            value for stats in (job.step(tokens(16, 99)) for _ in range(3)) for value in (stats.loss, stats.grad_norm)
        ]

    plain, compiled = on_ranks(1, lambda: (run(False), run(True)), timeout_s=300)[0]
    assert compiled == pytest.approx(plain, rel=1e-5 if precision == "fp32" else 3e-3)


class Aligned(toys.Lm):
    def forward(self, tokens):
        for block in self.blocks:
            block.up.register_forward_pre_hook(lambda *_, block=block: self.look_at(block))
        return super().forward(tokens)

    @torch.compiler.disable
    def look_at(self, block):
        assert [param.data_ptr() % 16 for param in block.parameters()] == [0] * 8


def test_every_weight_starts_at_a_multiple_of_16_bytes_as_inductor_assumes():
    def run():
        torch.compile = lambda function, **_: function
        for engine in (config for name, config in ON_DEMAND.items() if name != "fsdp1-flat"):
            for precision in ("fp32", "bf16"):
                task = SimpleNamespace(teacher=Aligned().eval().requires_grad_(False))
                task.loss = lambda model, batch, task=task: (model(batch[0]) - task.teacher(batch[0])).square().mean()
                settings = {"engine": engine | {"compile": True}, "precision": precision}
                job = Trainer(Aligned, task, trainer={"check_first_step": False}, **settings)
                assert job.step((toys.Tokens(2).inputs,)).loss > 0

    on_ranks(2, run)
