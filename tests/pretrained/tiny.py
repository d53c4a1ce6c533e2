"""Tiny published models, their tokenizers and data, made on the spot."""

import importlib.util
import json
import multiprocessing
import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from harness import Trainer
from tests import reference
from tests.running import ENGINES

WORDS = ["the", "a", "cat", "dog", "sees", "likes", "red", "blue", "fish", "bird", "user", "assistant", "model"]
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SPECIAL += ["<start_of_turn>", "<end_of_turn>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>", "<pad>"]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.2}


def template(name):
    """A published model's, from the copies that trl ships."""
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def tokenizer(folder, chat_template=None, marks="$A"):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learner = trainers.BpeTrainer(
        vocab_size=310, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([" ".join(WORDS), "\n\n"] * 3, learner)
    core.post_processor = processors.TemplateProcessing(single=marks, special_tokens=[("<s>", 0), ("</s>", 1)])
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    made.chat_template = chat_template
    Path(folder, "chat_template.jinja").unlink(missing_ok=True)
    made.save_pretrained(folder)
    return made


def language_model(folder="base", kind="llama", chat="smollm2", marks="$A", **config):
    torch.manual_seed(1)
    sizes = SIZES | ({"num_key_value_heads": 2} if kind not in ("gpt2", "bloom", "mamba") else {})
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | config))
    model.save_pretrained(folder)
    tokenizer(folder, chat and template(chat), marks)
    return model.eval()


def sentence(chance):
    return " ".join(chance.choices(WORDS[:10], k=chance.randint(1, 6)))


def conversations(count=7, turns=(1, 2)):
    chance = random.Random(0)
    roles = [("user", "assistant") * chance.choice(turns) for _ in range(count)]
    return [{"messages": [{"role": role, "content": sentence(chance)} for role in speakers]} for speakers in roles]


def pairs(count=5):
    chance = random.Random(0)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [{key: [{"role": role, "content": sentence(chance)}] for key, role in roles.items()} for _ in range(count)]


def write(records, name="chats.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def trainer(engine, model="causal_lm", task="causal_lm", name="base", options=(), **settings):
    spec = (
        {"_target_": f"harness.models.hf.{model}", "name": name, **dict(options)} if isinstance(model, str) else model
    )
    engine = ENGINES[engine] if isinstance(engine, str) else engine
    return Trainer(spec, task, settings.pop("optimizer", reference.sgd), engine=engine, **settings)


def in_child(function, *arguments):
    """For trl, whose trainers leave state behind in their process."""
    receiver, sender = multiprocessing.Pipe()

    def run():
        torch.save(function(*arguments), "child.pt")
        sender.send(True)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(200)
    child.kill()
    assert receiver.poll(), "the child process has failed"
    return torch.load("child.pt")
