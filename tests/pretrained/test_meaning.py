"""A published model keeps what it has learnt, and does here what it does in its own library."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from harness.models.gpt import GPT
from harness.models.vit import ViT
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

from harness import Refusal, Trainer
from harness.optim.muon import Muon
from harness.tasks import chunked_loss
from harness.tasks.causal_lm import CausalLM
from harness.tasks.multilabel import MultiLabel
from tests.optim.recipes import refusal_of
from tests.pretrained import tiny
from tests.running import cli, on_ranks, refused, summary

CHAT = ["train", "model=hf_causal_lm", "model.name=base", "task=causal_lm", "data=chat", "data.path=chats.jsonl"]
CHAT += ["trainer.batch_size=4", "trainer.max_steps=2", "hydra.run.dir=run", "launch.nproc=2"]


def with_two_more_tokens(**config):
    coder = tiny.tokenizer("base")
    model = tiny.language_model(vocab_size=len(coder), **config)
    coder = transformers.AutoTokenizer.from_pretrained("base")
    coder.add_tokens(["<new>", "<newer>"])
    coder.save_pretrained("base")
    replies = [{"prompt": f"a cat {word}", "completion": "<new> dog <newer>"} for word in tiny.WORDS]
    tiny.write(replies)
    return model


@pytest.mark.parametrize("tied", [False, True])
def test_the_vocabulary_grows_and_the_old_rows_stay(tied):
    old = with_two_more_tokens(tie_word_embeddings=tied)
    cli(*CHAT, "optimizer.lr=0")
    cli("export", "run", "out"), cli("eval", "checkpoint=run", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == summary("run")["metrics"]
    new = transformers.AutoModelForCausalLM.from_pretrained("out")
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(version, getter)().weight for version in (old, new))
        torch.testing.assert_close(after, torch.cat([before, before.mean(0).expand(2, -1)]))


def test_lora_learns_the_new_tokens_and_another_tokenizer_is_still_refused():
    with_two_more_tokens()
    cli(*CHAT, "lora.rank=2", "optimizer.lr=0.01")
    cli(*CHAT, "resume=auto", "trainer.max_steps=3"), cli("export", "run", "out")
    assert not torch.allclose(*load_file("out/model.safetensors")["model.embed_tokens.weight"][-2:])
    tiny.language_model("small", vocab_size=300)
    assert "Use the model's own tokenizer" in refused(*CHAT, "model.name=small", "hydra.run.dir=other")


def started_from(source, build, **init):
    save_file({name: values.clone() for name, values in source.state_dict().items()}, "start.safetensors")
    return on_ranks(2, lambda: Trainer(build, init={"weights": "start.safetensors", **init}).state_dict())[0]


def test_position_embeddings_keep_what_was_learnt():
    vit = partial(timm.models.VisionTransformer, patch_size=4, embed_dim=8, depth=1, num_heads=2, num_classes=3)
    small = vit(img_size=8)
    expected = timm.layers.resample_abs_pos_embed(small.pos_embed, [3, 3], num_prefix_tokens=1)
    for init in ({}, {"allow_missing": ["pos_embed"]}):
        torch.testing.assert_close(started_from(small, partial(vit, img_size=12), **init)["pos_embed"], expected)
    built_in = ViT(3, 8, 4, 1, 8, 2)
    expected = nn.functional.interpolate(built_in.positions, 4, mode="bicubic", antialias=True)
    torch.testing.assert_close(started_from(built_in, partial(ViT, 3, 16, 4, 1, 8, 2))["positions"], expected)
    short, long, tokens = GPT(11, 4, 1, 8, 2), GPT(13, 9, 1, 8, 2), torch.tensor([[1, 5, 2, 7]])
    long.load_state_dict(started_from(short, partial(GPT, 13, 9, 1, 8, 2)))
    torch.testing.assert_close(long(tokens)[..., :11], short(tokens))


def test_inherited_generation_settings_do_not_contradict_the_targets():
    coder = tiny.tokenizer("base", marks="<s> $A </s>")
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "pad_token_id": coder.pad_token_id}
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 1, "dropout": 0.0}
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=320, **sizes | tokens))
    model.generation_config.update(min_length=24, no_repeat_ngram_size=1, forced_bos_token_id=7, forced_eos_token_id=1)
    model.save_pretrained("base")
    path = tiny.write([{"source": word, "target": "cat cat cat"} for word in tiny.WORDS])
    job = ["model=hf_seq2seq", "model.name=base", "task=seq2seq", "data=text_pairs", f"data.train_path={path}"]
    cli(
        "train",
        *job,
        "trainer.batch_size=4",
        "trainer.max_steps=80",
        "trainer.val_every=80",
        "optimizer.lr=0.01",
        "engine=ddp",
        "hydra.run.dir=run",
    )
    cli("predict", "checkpoint=run", f"input={path}", "predictions=out.jsonl"), cli("export", "run", "out")
    assert {json.loads(line)["generated"] for line in Path("out.jsonl").read_text().splitlines()} == {"cat cat cat"}
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained("out")
    assert (
        coder.decode(exported.generate(**coder("a", return_tensors="pt"))[0], skip_special_tokens=True) == "cat cat cat"
    )


class Mine(CausalLM):
    def loss(self, model, batch):
        return 2 * super().loss(model, batch)


def test_a_subclass_keeps_the_balancing_loss_and_the_chunked_head(monkeypatch):
    tiny.language_model(kind="mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.1)
    tokens, chunked = torch.randint(300, (4, 7)), []
    monkeypatch.setattr(
        chunked_loss,
        "summed_loss",
        lambda *arguments, real=chunked_loss.summed_loss: chunked.append(1) or real(*arguments),
    )

    def run(task):
        chunked.clear()
        stats = tiny.trainer("fsdp2", task=task, trainer={"check_first_step": None}).step(
            (tokens[:, :-1], tokens[:, 1:])
        )
        return stats.loss, stats.parts, bool(chunked)

    base, mine = on_ranks(2, lambda: [run(CausalLM()), run(Mine())])[0]
    assert mine == (pytest.approx(2 * base[0]), pytest.approx(base[1]), base[2]) and base[1]["aux_loss"] > 0.1


class Tags(MultiLabel):
    pass


def test_a_subclass_exports_its_kind_of_problem():
    tiny.language_model()
    data = TensorDataset(torch.randint(2, 300, (4, 5)), torch.ones(4, 3))

    def run():
        job = tiny.trainer("ddp", "classifier", Tags(), options={"num_labels": 3}, trainer={"batch_size": 4})
        job.fit(data), job.save("saved")

    on_ranks(1, run), cli("export", "saved", "out")
    assert json.loads(Path("out/config.json").read_text())["problem_type"] == "multi_label_classification"


def decoded(model):
    tokens, cache, text = torch.tensor([[5, 9, 33]]), None, []
    for _ in range(5):
        output = model(input_ids=tokens, past_key_values=cache)
        tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        text.append(int(tokens))
    return text


def test_a_decoding_loop_has_its_cache():
    expected = decoded(tiny.language_model())

    def run():
        jobs = [
            tiny.trainer({"name": "fsdp2", "activation_checkpointing": checkpointing}, task=None)
            for checkpointing in (False, True)
        ]
        texts, batch = [job.run(decoded) for job in jobs], torch.randint(300, (2, 4))
        jobs[1].step(batch, loss=lambda model, batch: model(batch).logits.square().mean())
        return texts, refusal_of(lambda: jobs[1].step(batch, loss=lambda model, _: decoded(model)))

    texts, message = on_ranks(2, run)[0]
    assert texts == [expected] * 2 and "Decode under torch.no_grad()" in message


def test_a_lone_tensor_is_a_speech_models_input_features():
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_mel_bins": 4, "max_source_positions": 3}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    build = partial(
        transformers.WhisperForConditionalGeneration, transformers.WhisperConfig(vocab_size=9, **sizes | tokens)
    )
    batch = {"input_features": torch.randn(2, 4, 6), "labels": torch.randint(9, (2, 3))}

    def run():
        job = Trainer(build, "seq2seq")
        return job.predict(**batch).loss.item(), job.step(batch).loss

    expected, loss = on_ranks(1, run)[0]
    assert loss == pytest.approx(expected)


class LightningModule(nn.Module):
    """Lightning's class is recognised by its name, so that the harness need not import it."""

    def training_step(self, batch):
        pass

    def configure_optimizers(self):
        pass


class Lit(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(5, 3)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return self(batch[0]).square().mean()


def test_a_lightning_modules_own_step_is_not_ignored():
    batch = torch.randn(4, 5), torch.zeros(4).long()
    with pytest.raises(Refusal, match="LightningModule, whose training_step would never be called"):
        on_ranks(1, lambda: Trainer(Lit).step(batch))
    task = type("Task", (), {"loss": lambda self, model, batch: model.training_step(batch)})
    assert on_ranks(1, lambda: Trainer(Lit, task()).step(batch).step) == [1]


class Detects:
    def loss(self, model, batch):
        return sum(model(*batch).values())

    def evaluate(self, model, batch):
        return {"loss": sum(1.0 + len(detection["boxes"]) for detection in model(batch[0]))}


def detector(num_classes=2):
    backbone = nn.Conv2d(3, 32, 8, 8)
    backbone.out_channels = 32
    anchors = torchvision.models.detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    return torchvision.models.detection.FCOS(backbone, num_classes, 16, 16, anchor_generator=anchors)


def scenes():
    target = {"boxes": torch.tensor([[1.0, 1, 9, 9]]), "labels": torch.tensor([1])}
    return [(torch.rand(3, 16, 16), target) for _ in range(4)]


def as_lists(samples):
    return tuple(map(list, zip(*samples, strict=True)))


def test_a_detector_validates_and_predicts():
    job = [f"+model._target_={__name__}.detector", f"task._target_={__name__}.Detects", "trainer.batch_size=2"]
    job += [f"+data.{split}._target_={__name__}.scenes" for split in ("train", "val")]
    assert "is not tried" not in cli("train", *job, f"+data.collate={__name__}.as_lists", "hydra.run.dir=run")
    cli("predict", "checkpoint=run", f"+input._target_={__name__}.scenes", "predictions=out.jsonl")
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert len(rows) == 4 and {"boxes", "scores", "labels"} <= rows[0].keys()


def equal_blocks():
    return nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(12)))


@pytest.mark.parametrize("order", ["model", "name"])
def test_imported_state_that_fits_two_orders_needs_its_order_stated(order):
    model, batch = equal_blocks(), (torch.randn(4, 3) * 100, torch.zeros(4).long())
    named = list(model.named_parameters())
    optimizer = torch.optim.Adam([param for _, param in (sorted(named) if order == "name" else named)], 0.01)
    for step in range(2):
        if step:
            torch.save(model.state_dict(), "model.pt"), torch.save(optimizer.state_dict(), "state.pt")
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    def run(stated):
        init = {"weights": "model.pt", "optimizer_state": "state.pt", "optimizer_order": stated}
        job = Trainer(equal_blocks, optimizer=partial(torch.optim.Adam, lr=0.01), init=init)
        job.step(batch)
        return job.state_dict()

    with pytest.raises(Refusal, match=re.escape("init.optimizer_order=model")):
        on_ranks(2, run, None)
    torch.testing.assert_close(on_ranks(2, run, order)[0], dict(model.state_dict()))


class NamedOutOfOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.c, self.b = (nn.Parameter(torch.randn(size)) for size in (4, 4, 8))

    def forward(self, x):
        return x * self.a + self.c * self.b.sum()


def test_imported_state_that_fits_the_models_order_in_two_ways_is_not_paired_by_name():
    model = NamedOutOfOrder()
    optimizer = torch.optim.Adam([{"params": [model.a]}, {"params": [model.c, model.b]}])
    model(torch.randn(4)).sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), "model.pt"), torch.save(optimizer.state_dict(), "state.pt")
    init = {"weights": "model.pt", "optimizer_state": "state.pt"}
    with pytest.raises(Refusal, match="fit both the model's order and the order of the names"):
        on_ranks(1, lambda: Trainer(NamedOutOfOrder, optimizer=torch.optim.Adam, init=init) and None)


@pytest.mark.parametrize(
    ("layer", "shape", "as_rows"),
    [
        (partial(nn.ConvTranspose2d, 36, 8, 2), (4, 36, 3, 3), lambda weight: weight.transpose(0, 1).flatten(1)),
        (
            partial(nn.ConvTranspose1d, 6, 8, 2, groups=2),
            (4, 6, 3),
            lambda weight: torch.cat(weight.transpose(0, 1).chunk(2, 1)).flatten(1),
        ),
        (partial(transformers.pytorch_utils.Conv1D, 32, 8), (16, 8), lambda weight: weight.T),
    ],
)
def test_muon_takes_a_row_for_each_output_channel(layer, shape, as_rows):
    inputs, optimizer = torch.randn(shape), partial(Muon, lr=0.02, adjust_lr_fn="original", weight_decay=0)

    def run():
        job = Trainer(layer, optimizer=optimizer)
        before = job.state_dict()
        job.step(inputs, loss=lambda model, batch: model(batch).square().mean())
        return before, job.state_dict()

    before, after = on_ranks(2, run)[0]
    (plain := layer()).load_state_dict(before)
    plain(inputs).square().mean().backward()
    matrix = nn.Parameter(as_rows(plain.weight.detach()).clone())
    matrix.grad = as_rows(plain.weight.grad)
    optimizer([matrix]).step()
    torch.testing.assert_close(as_rows(after["weight"]), matrix.detach(), rtol=0, atol=1e-4)
