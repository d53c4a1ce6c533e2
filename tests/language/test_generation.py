"""Generation in validation and in `harness predict`, against transformers' own `generate` on one prompt at a time."""

import csv
import json
import random
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from harness.models.gpt import GPT
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import Refusal, Trainer
from harness.data.chat import chat
from harness.data.chat.records import awaiting_reply
from harness.engines import unsharded
from harness.pretrained import generation as published
from harness.tasks.causal_lm import CausalLM
from harness.tasks.generation import Generation
from harness.tasks.text_metrics import TextMetrics
from harness.training.trainer import CommandTrainer
from tests import reference, toys
from tests.pretrained import tiny
from tests.running import ENGINES, TOY, cli, logged, on_ranks, refused, summary

JOB = ["train", "model=hf_causal_lm", "model.name=base", "task=causal_lm", "data=chat", "data.path=chats.jsonl"]
JOB += ["data.val_path=val.jsonl", "trainer.batch_size=4", "launch.nproc=2", "hydra.run.dir=run"]
CHATS = tiny.conversations(9)


def talkative_model():
    """Its replies have many lengths. It was published with sampling and a minimum length."""
    model = tiny.language_model()
    with torch.no_grad():
        model.lm_head.weight[[1, 3]] *= 2.5
    model.generation_config.update(do_sample=True, temperature=0.6, min_length=60, repetition_penalty=1.5)
    model.save_pretrained("base")
    tiny.write(CHATS), tiny.write(CHATS, "val.jsonl")


def replies(folder, records=CHATS, **settings):
    model, coder = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    found = []
    for record in records:
        inputs = coder.apply_chat_template(record["messages"][:-1], add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, **settings)[0, inputs["input_ids"].shape[1] :]
        found.append(coder.decode(tokens, skip_special_tokens=True))
    return found


GREEDY = {"do_sample": False, "min_length": 0, "repetition_penalty": 1.0, "eos_token_id": [1, 3], "max_new_tokens": 12}


def texts_in_validation(engine, generate, data=None, model=None, **trainer):
    """Collective. Return the generated texts and the references, as a metric of the user's is given them on rank 0."""
    seen = []

    def count(texts, references):
        seen.append((texts, references))
        return len(texts)

    data = data or chat("val.jsonl", "val", "base", val_fraction=1)
    model = model or {"_target_": "harness.models.hf.causal_lm", "name": "base"}
    task, limits = CausalLM(generate=generate, text_metrics=[count]), {"val_batch_size": 2} | trainer
    job = CommandTrainer(model, task, engine=engine, trainer=limits, precision="fp32")
    assert job.validate(data)["val/count"] == len(data)
    return seen[0] if seen else None, job


def greedy_texts_are_transformers(engines, **more):
    expected = [text.strip() for text in replies("base", **GREEDY, **more)]
    assert more or len({len(text) for text in expected}) > 3
    for engine in engines:
        for unshards in (None, False):
            seen, job = texts_in_validation(engine, {"max_new_tokens": 12, **more}, unshard_to_generate=unshards)
            wanted = expected, [record["messages"][-1]["content"] for record in CHATS]
            assert job.rank or seen == wanted, (engine, unshards)


def test_greedy_texts_are_transformers_on_every_engine():
    talkative_model()
    on_ranks(2, greedy_texts_are_transformers, ENGINES.values())


VARIANTS = {
    "beams": (3, [ENGINES["fsdp2-native"], ENGINES["fairscale"]], {"num_beams": 2}),
    "tp": (4, [{"tp_size": 2}], {}),
    "cp": (2, [{"cp_size": 2}], {}),
    "recomputed": (2, [{"activation_checkpointing": True, "cpu_offload": True}], {}),
    "compiled": (2, [{"compile": True}, {"name": "ddp", "compile": True}], {}),
}


@pytest.mark.usually("beams", "cp")
@pytest.mark.parametrize("name", VARIANTS)
def test_with_other_options(name):
    talkative_model()
    ranks, engines, more = VARIANTS[name]
    on_ranks(ranks, partial(greedy_texts_are_transformers, engines, **more), timeout_s=200)


def test_the_weights_are_gathered_once_and_samples_are_the_same_on_any_rank_count(monkeypatch):
    talkative_model()
    calls, gather = [], unsharded.gather_parameters
    monkeypatch.setattr(
        unsharded, "gather_parameters", lambda *args, **named: calls.append(1) or gather(*args, **named)
    )

    def sampled():
        return texts_in_validation("fsdp2", {"max_new_tokens": 6, "do_sample": True})[0], len(calls)

    (alone, none), (together, one) = (on_ranks(ranks, sampled)[0] for ranks in (1, 3))
    assert (
        alone == together and (none, one) == (0, 1) and alone[0] != [text.strip() for text in replies("base", **GREEDY)]
    )


def continued(model, prompt, count, context=99):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens[-context:]]))[0, -1].argmax()))
    return tokens[len(prompt) :]


def lively_gpt(seq_len=8):
    model = reference.fresh(GPT, vocab_size=11, seq_len=seq_len, layers=2, width=8, heads=2).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.7)
    return model


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 10), min_size=1, max_size=10), min_size=1, max_size=4))
def test_the_gpts_cache_changes_nothing(prompts):
    model, rows = lively_gpt(), list(map(torch.tensor, prompts))
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
    tokens = model.generate(pad(rows), pad(list(map(torch.ones_like, rows))), max_new_tokens=6)
    assert tokens[:, -6:].tolist() == [continued(model, prompt, 6, context=8) for prompt in prompts]


def test_the_gpt_runs_each_token_once_and_samples_as_transformers_filters():
    model, lengths = lively_gpt(), []
    model.blocks[0].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    model.generate(prompt := torch.tensor([[1, 2, 3]]), max_new_tokens=4)
    assert lengths == [3, 1, 1, 1]
    logits = model(prompt)[:, -1].detach() / 2
    logits = transformers.TopPLogitsWarper(0.8)(None, transformers.TopKLogitsWarper(6)(None, logits))
    drawn = model.generate(prompt.expand(4000, -1), max_new_tokens=1, do_sample=True, temperature=2, top_k=6, top_p=0.8)
    shares = drawn[:, -1].bincount(minlength=11) / 4000
    assert (shares > 0).equal(logits[0].isfinite()) and shares.tolist() == pytest.approx(logits[0].softmax(0), abs=0.03)


def plain_text_is_continued_from_its_first_half(engines, model):
    tokens = torch.randint(11, (5, 9), generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:])
    for engine in engines:
        for unshards in (None, False):
            seen, job = texts_in_validation(engine, {"max_new_tokens": 3}, data, model, unshard_to_generate=unshards)
            (twin := model()).load_state_dict(job.state_dict())
            wanted = [continued(twin.eval(), row[:4].tolist(), 3) for row in tokens], tokens[:, 4:7].tolist()
            assert job.rank or seen == tuple([" ".join(map(str, row)) for row in side] for side in wanted), engine


def test_the_gpt_and_a_users_model_generate_when_sharded():
    def run():
        engines = [ENGINES["fsdp2-native"], ENGINES["fairscale-flat"]]
        plain_text_is_continued_from_its_first_half([*engines, {"tp_size": 2}, {"cp_size": 2}], lively_gpt)
        plain_text_is_continued_from_its_first_half(engines[1:], toys.Lm)

    on_ranks(2, run)


class Counter(torch.nn.Module):
    """Always right on texts that count upwards. It has 8 positions."""

    def __init__(self):
        super().__init__()
        self.table, self.positions = torch.nn.Parameter(torch.eye(11).roll(1, 1)), torch.nn.Embedding(8, 11)

    def forward(self, input_ids):
        return self.table[input_ids] + 0 * self.positions(torch.arange(input_ids.shape[1]))


def test_a_model_that_is_always_right_on_plain_text_gets_full_marks():
    rows = [(torch.arange(9) + start) % 11 for start in range(5)]
    pairs = [(row[:-1], row[1:].masked_fill(torch.arange(8) >= 8 - number, -100)) for number, row in enumerate(rows)]

    def run():
        for data in (pairs, [{"input_ids": inputs, "labels": targets} for inputs, targets in pairs]):
            for unshards in (None, False):
                seen, job = texts_in_validation("fsdp2", {}, data, Counter, unshard_to_generate=unshards)
                assert job.rank or seen[0] == seen[1] == ["4 5 6 7 8", "5 6 7 8", "5 6 7 8", "6 7 8", "6 7 8"]

    on_ranks(2, run)


def test_an_export_has_the_default_length_of_validation():
    assert published.overrides({"max_new_tokens": 5}, None, {}, {"num_beams": 2})["max_new_tokens"] == 128


def test_the_whole_text_beside_an_instruction_is_not_the_prompt():
    record = {"instruction": "Name a colour.", "input": "", "output": "Blue.", "text": "Name a colour. Blue."}
    assert awaiting_reply(record).messages[0]["content"] == "Name a colour."


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_from_the_command_to_the_monitor_the_logger_predictions_and_the_export():
    import jiwer  # The CUDA tests import this file on machines that lack these three.
    import sacrebleu
    from rouge_score.rouge_scorer import RougeScorer

    talkative_model()
    job = [
        *JOB,
        "task.generate.max_new_tokens=12",
        "trainer.monitor=rougeL",
        "trainer.max_steps=30",
        "trainer.val_every=15",
    ]
    cli(*job, "optimizer.lr=0.03", "lora.rank=8", "lora.targets=all-linear", "lora.train=[lm_head]")
    cli("export", "run", "out")
    texts, wanted = replies("out"), [record["messages"][-1]["content"] for record in CHATS]
    stripped = [text.strip() for text in texts]
    rouge = [RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure for pair in zip(wanted, stripped, strict=True)]
    expected = {
        "val/exact_match": sum(map(str.__eq__, stripped, wanted)) / 9,
        "val/rougeL": sum(rouge) / 9,
        "val/bleu": sacrebleu.corpus_bleu(stripped, [wanted]).score,
        "val/wer": jiwer.wer(wanted, stripped),
    }
    result = summary("run")
    assert {name: result["metrics"][name] for name in expected} == pytest.approx(expected) and sum(rouge) > 1
    assert result["best"]["value"] == max(value for _, value in logged("run", "val/rougeL"))
    shown = EventAccumulator("run/tensorboard").Reload().Tensors("val/generated/text_summary")[-1]
    assert f"reference: {wanted[0]}" in shown.tensor_proto.string_val[0].decode()

    cli("eval", "checkpoint=run", "predictions=scored.jsonl", "engine=ddp", "launch.nproc=1", "hydra.run.dir=eval")
    assert {name: summary("eval")["metrics"][name] for name in expected} == pytest.approx(expected)
    assert [row["generated"] for row in rows_of("scored.jsonl")] == texts
    tiny.write([*({"messages": record["messages"][:-1]} for record in CHATS[:4]), *CHATS[4:]], "open.jsonl")
    cli("predict", "checkpoint=run", "input=open.jsonl", "predictions=replies.jsonl")
    assert [row["generated"] for row in rows_of("replies.jsonl")] == texts
    Path("lines.txt").write_text("a cat\r\n\r\nthe dog sees\r\n", encoding="utf-8-sig")
    cli(
        "predict",
        "checkpoint=run",
        "input=lines.txt",
        "predictions=lines.csv",
        "task.generate.max_new_tokens=3",
        "launch.nproc=1",
    )
    asked = [{"messages": [{"role": "user", "content": text}, None]} for text in ("a cat", "the dog sees")]
    with open("lines.csv", encoding="utf-8-sig", newline="") as file:
        assert [row["generated"] for row in csv.DictReader(file)] == replies("out", asked, max_new_tokens=3)


def test_predict_continues_texts_with_the_built_in_gpt():
    Path("a.txt").write_text("one two three four.. " * 200)
    job = [
        "train",
        "model=gpt_tiny",
        "model.layers=1",
        "model.width=32",
        "task=causal_lm",
        "data=text",
        "data.path=a.txt",
    ]
    cli(
        *job,
        "data.seq_len=16",
        "trainer.batch_size=16",
        "trainer.max_steps=80",
        "optimizer.lr=0.01",
        "hydra.run.dir=run",
    )
    Path("asked.csv").write_text("id,Prompt\n1,one tw\n2,four.. one two three f\n")
    cli("predict", "checkpoint=run", "input=asked.csv", "predictions=out.jsonl", "task.generate.max_new_tokens=20")
    assert [row["generated"] for row in rows_of("out.jsonl")] == ["o three four.. one t", "our.. one two three "]
    tiny.write([{"instruction": "one tw", "text": "one two three"}], "alpaca.jsonl")
    cli("predict", "checkpoint=run", "input=alpaca.jsonl", "predictions=out.jsonl", "task.generate.max_new_tokens=7")
    assert rows_of("out.jsonl")[0]["generated"] == "o three"
    tiny.write([{"prompt": "a"}, {"prompt": " "}], "bad.jsonl")
    assert "bad.jsonl, line 2: the prompt is empty" in refused(
        "predict", "checkpoint=run", "input=bad.jsonl", "predictions=b.csv"
    )


def test_an_encoder_decoder_generates_as_transformers_does():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 320}
    config = transformers.T5Config(**sizes, eos_token_id=1, pad_token_id=13, decoder_start_token_id=13)
    transformers.T5ForConditionalGeneration(config).save_pretrained("base")
    coder, chance = tiny.tokenizer("base", marks="$A </s>"), random.Random(0)
    sources = [tiny.sentence(chance) for _ in range(7)]
    for name in ("pairs.jsonl", "val.jsonl"):
        tiny.write([{"source": text, "target": text.split()[0]} for text in sources], name)
    job = [
        "train",
        "model=hf_seq2seq",
        "model.name=base",
        "task=seq2seq",
        "data=text_pairs",
        "data.train_path=pairs.jsonl",
    ]
    job += [
        "data.val_path=val.jsonl",
        "task.generate={max_new_tokens:5}",
        "trainer.batch_size=7",
        "trainer.max_steps=30",
    ]
    cli(*job, "optimizer.lr=0.03", "launch.nproc=2", "trainer.val_every=30", "hydra.run.dir=run")
    cli("export", "run", "out")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("out")
    texts = [
        coder.decode(model.generate(**coder(text, return_tensors="pt"))[0], skip_special_tokens=True)
        for text in sources
    ]
    right = sum(text.strip() == source.split()[0] for text, source in zip(texts, sources, strict=True))
    assert summary("run")["metrics"]["val/exact_match"] == pytest.approx(right / 7) and right
    cli("predict", "checkpoint=run", "input=val.jsonl", "predictions=out.jsonl", "trainer.unshard_to_generate=false")
    assert [row["generated"] for row in rows_of("out.jsonl")] == texts


def lengths(texts, references):
    return {"longest": max(map(len, texts)), "cost": len(references)}


def test_metrics_by_name_and_in_any_script():
    metrics = TextMetrics(["rouge", "cer", "normalized_wer", f"{__name__}.lengths"])
    found = metrics.compute(["Привет, мир", "猫が好き"], ["привет мир!", "猫が好き"])
    assert (found["rouge1"], found["rouge2"], found["normalized_wer"], found["longest"]) == (1, 1, 0, 11)
    assert found["cer"] > 0 and metrics.names is None
    assert metrics.compute(["एक दिन"], ["एक दान"])["rouge1"] == 0.5


def test_no_text_metric_hides_another_of_the_same_name():
    first, second = (lambda *_: {"a": 1}), (lambda *_: {"b": 2})
    assert TextMetrics([first, second, first]).compute(["x"], ["x"]) == {"a": 1, "b": 2}
    with pytest.raises(Refusal, match="both called exact_match"):
        TextMetrics(["exact_match", lambda *_: {"exact_match": 0}]).compute(["x"], ["x"])


@pytest.mark.parametrize(
    ("generate", "metrics", "message"),
    [
        (8, None, "Give it settings"),
        ({"max_new_tokens": 0}, None, "at least 1"),
        ({"temperature": 0.7}, None, "do_sample=true"),
        ({"num_return_sequences": 2}, None, "one text"),
        ({"stop_strings": ["x"]}, None, "eos_token_id"),
        ({}, ["blue"], "bleu"),
        (None, ["bleu"], "nothing is generated"),
    ],
)
def test_bad_settings(generate, metrics, message):
    with pytest.raises(Refusal, match=message):
        Generation.if_given(generate, metrics)


def test_a_misspelt_setting_or_monitor_stops_before_training():
    job = ["train", *TOY, "launch.nproc=1"]
    assert "max_new_tokens" in refused(*job, "task.generate.max_new_token=3")
    assert "val/exact_match" in refused(*job, "task.generate.max_new_tokens=3", "trainer.monitor=exact_mach")


def test_a_prompt_beyond_the_models_positions_is_named():
    tiny.language_model(kind="gpt2", n_positions=200), tiny.write(CHATS, "val.jsonl")
    with pytest.raises(Refusal, match="new ones exceed 200 positions"):
        on_ranks(1, texts_in_validation, "ddp", {"max_new_tokens": 190})


def test_a_failing_metric_loses_no_training():
    def fails_later(texts, references, calls=[]):  # noqa: B006
        calls.append(1)
        return 1 / (3 - len(calls))

    def run():
        task = CausalLM(generate={"max_new_tokens": 2}, text_metrics=[fails_later])
        Trainer(toys.Lm, task, trainer={"batch_size": 4, "max_steps": 9, "val_every": 2}, folder="run").fit(
            toys.Tokens(), toys.Tokens(5)
        )

    with pytest.raises(Exception, match="division by zero"):
        on_ranks(2, run)
    assert Path("run/checkpoints/step-00000006").exists()
