"""Tiny encoders and a tiny Whisper, with data for them, made on the spot."""

import json
import random
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

from tests.pretrained import tiny

PEOPLE, PLACES = ["Anna Berg", "Olaf", "Maria de Souza"], ["Paris", "New York", "Zürich"]


def bert(folder="base"):
    torch.manual_seed(1)
    letters = sorted(set("".join([*PEOPLE, *PLACES, "abcdefghijklmnopqrstuvwxyzWI.,?0123456789"])) - {" "})
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "lives", "in", "and", "Par", "##is", "Anna", "New", "Who"]
    vocabulary = {
        word: number for number, word in enumerate([*words, *letters, *(f"##{letter}" for letter in letters)])
    }
    transformers.BertTokenizer(vocabulary, do_lower_case=False, model_max_length=64).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=64, **sizes, **dropout)
    transformers.BertForPreTraining(config).save_pretrained(folder)


def tagged(count, seed=0):
    chance, sentences = random.Random(seed), []
    for _ in range(count):
        parts = [
            (chance.choice(PEOPLE), "PER"),
            ("lives in", ""),
            (chance.choice(PLACES), "LOC"),
            (f"{chance.randrange(99)} .", ""),
        ]
        words = [
            (word, f"{'I' if place else 'B'}-{kind}" if kind else "O")
            for text, kind in parts
            for place, word in enumerate(text.split())
        ]
        sentences.append({"tokens": [word for word, _ in words], "ner_tags": [tag for _, tag in words]})
    return sentences


def write_conll(sentences, name):
    lines = [
        "".join(f"{word} NN {tag}\n" for word, tag in zip(*sentence.values(), strict=True)) for sentence in sentences
    ]
    Path(name).write_text("-DOCSTART- -X- O\n\n" + "\n".join(lines), encoding="utf-8")
    return name


def questions(count, seed=0):
    chance, records = random.Random(seed), []
    for number in range(count):
        person, place = chance.choice(PEOPLE), chance.choice(PLACES)
        context = "and in and in . " * chance.randrange(9) + f"{person} lives in {place}, {chance.randrange(999)}."
        answers = {"text": [place, f"in {place}"], "answer_start": [context.index(place), context.index(place) - 3]}
        records.append({"id": str(number), "question": "Where?", "context": context, "answers": answers})
    return records


def write_squad(records, name):
    def nested(record):
        answers = [
            {"text": text, "answer_start": start} for text, start in zip(*record["answers"].values(), strict=True)
        ]
        return {
            "context": record["context"],
            "qas": [{"id": record["id"], "question": record["question"], "answers": answers}],
        }

    Path(name).write_text(
        json.dumps({"version": "1.1", "data": [{"paragraphs": list(map(nested, records))}]}, indent=1)
    )
    return name


def whisper(folder="base"):
    torch.manual_seed(1)
    vocabulary = {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    coder = transformers.WhisperTokenizer(vocabulary | {"<|endoftext|>": 256}, [], pad_token="<|endoftext|>")
    special = ["startoftranscript", "en", "zh", "de", "translate", "transcribe", "startofprev", "notimestamps"]
    coder.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in special]})
    ids = {name: coder.convert_tokens_to_ids(f"<|{name}|>") for name in special}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 256) | {
        "decoder_start_token_id": ids["startoftranscript"]
    }
    sizes = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    lengths = {"max_source_positions": 50, "max_target_positions": 20, "begin_suppress_tokens": None}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(vocab_size=len(coder), d_model=32, **sizes, **lengths, **tokens)
    )
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={f"<|{name}|>": ids[name] for name in ("en", "zh", "de")},
        task_to_id={name: ids[name] for name in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        suppress_tokens=[vocabulary["!"], vocabulary["#"]],
        **tokens,
    )
    for part in (model, coder, transformers.WhisperFeatureExtractor(chunk_length=1)):
        part.save_pretrained(folder)


TONES = {"tief": 200, "hoch!": 3000, "so so": 900}


def recordings(count, name, seed=0):
    """Write tones in several formats, rates and numbers of channels, and the table that names each."""
    import soundfile  # The CUDA tests import this file on machines that lack it.

    chance, rows = random.Random(seed), []
    Path("clips").mkdir(exist_ok=True)
    for number in range(count):
        text, rate = list(TONES)[number % 3], chance.choice([16000, 22050])
        wave = np.sin(np.arange(int(rate * chance.uniform(0.5, 0.9))) * 2 * np.pi * TONES[text] / rate) / 2
        rows.append({"audio": f"clips/{seed}-{number}.{chance.choice(['wav', 'flac'])}", "text": text})
        soundfile.write(rows[-1]["audio"], np.stack([wave] * chance.choice([1, 2]), 1), rate)
    return tiny.write(rows, name)
