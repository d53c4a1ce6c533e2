"""`data=audio_table`: recordings with their transcripts, for Whisper under `task=speech`."""

import hashlib
import importlib.util
import io
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from harness.data import holdout, tokenizers
from harness.data.formats import image_files, locations, records, tables
from harness.data.formats.index import IndexedSample, IndexReport, SampleIndex
from harness.data.formats.locations import Location
from harness.data.text import IGNORE
from harness.data.text_table import table_files
from harness.errors import Refusal, first_line
from harness.liveness import heartbeat
from harness.pretrained import hub

_AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif")
_AUDIO_COLUMNS = ("audio", "file_name", "path", "audio_filepath")
_TEXT_COLUMNS = ("text", "transcription", "sentence", "transcript")
_PREFIX_TOKENS = 4  # Whisper's decoder begins with up to four special tokens: start, language, task and no-timestamps.


class Recordings(Dataset):
    """Recordings with their transcripts. `collate` turns them into Whisper's spectrograms and tokens.

    Args:
        tables: The files that list the recordings. A recording's path is relative to the folder of the file that lists
            it.
        tokenizer: The model's hub name or folder, from which the tokenizer and the feature extractor are loaded.
        language: The transcripts' language, as a name or a code. A model that knows only English needs none.

    Attributes:
        rows: Four values for each sample: the audio's bytes or path; the transcript, or None; the index in `tables` of
            the file that lists the sample; and the sample's place in that file, such as ", line 3". The sequence is
            empty until the caller fills it.

    Raises:
        Refusal: A library is missing, the model is not Whisper, or the language is missing or unknown.
    """

    is_random = False

    def __init__(self, tables: list[Path], tokenizer: str | None, language: str | None) -> None:
        if not all(map(importlib.util.find_spec, ("soundfile", "soxr", "transformers"))):
            raise Refusal("data=audio_table needs soundfile, soxr and transformers.", "Install the speech extra.")
        import transformers

        tokenizers.require_pretrained(tokenizer, "audio_table")
        self._tables, self._tokenizer = tables, tokenizers.load_pretrained(str(tokenizer))
        if not hasattr(self._tokenizer, "set_prefix_tokens"):
            raise Refusal(f"data=audio_table is for Whisper, which {tokenizer} is not.", "Try openai/whisper-small.")
        folder = hub.folder_of(str(tokenizer))
        self._extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        self._most_tokens = hub.config_in(folder).get("max_target_positions", 448) - _PREFIX_TOKENS
        self.preparation = tokenizers.preparation(str(tokenizer)) | {"max_target_length": self._most_tokens}
        if hub.config_in(folder, "generation_config.json").get("is_multilingual", True):
            self._set_language(language)
        self.rows: Any = []
        self.notes: list[str] = []

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, str | None]:
        import soxr

        audio, text, table, place = self.rows[index]
        _, waveform, rate = self.read_audio(audio, table, place)
        wanted = self._extractor.sampling_rate
        return waveform if rate == wanted else soxr.resample(waveform, rate, wanted), text

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all rows, and of the size of each audio file that they name."""
        digest = hashlib.sha256(getattr(self.rows, "fingerprint", "").encode())
        for audio, _, table, _ in self.rows:
            heartbeat()
            if isinstance(audio, str) and (path := self._tables[table].parent / audio).is_file():
                digest.update(b"%d " % path.stat().st_size)
        return digest.hexdigest()

    def sample_name(self, index: int) -> str:
        """Return the path of the recording at `index`. If the table holds the audio itself, return its file and row."""
        audio, _, table, place = self.rows[index]
        return audio if isinstance(audio, str) else f"{self._tables[table].name}{place}"

    def reference(self, index: int) -> str:
        """Return the transcript at `index`."""
        return self.rows[index][1]

    def text_of(self, tokens: list[int]) -> str:
        """Decode the `tokens` that the model has generated."""
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def collate(self, samples: list[tuple[np.ndarray, str | None]]) -> dict[str, Tensor]:
        """Return the model's keyword arguments for `samples`. The labels lack the start token, which the model adds."""
        waveforms, texts = zip(*samples, strict=True)
        rate = self._extractor.sampling_rate
        features = self._extractor(list(waveforms), sampling_rate=rate, return_attention_mask=True, return_tensors="pt")
        batch = dict(features)
        if texts[0] is not None:
            rows = [torch.tensor(tokens[1:]) for tokens in self._tokenizer(list(texts))["input_ids"]]
            batch["labels"] = pad_sequence(rows, batch_first=True, padding_value=IGNORE)
        return batch

    def read_audio(self, audio: str | bytes, table: int, place: str) -> tuple[bytes, np.ndarray, int]:
        """Return a recording's encoded bytes, its waveform in mono, and its sampling rate.

        `audio`, `table` and `place` come from one of `rows`. Refuses audio that is missing, damaged, empty or too long.
        """
        import soundfile

        where, longest = f"{self._tables[table]}{place}", self._extractor.chunk_length
        try:
            content = (self._tables[table].parent / audio).read_bytes() if isinstance(audio, str) else audio
        except OSError as error:
            cause = f"{where}: cannot read {audio!r}: {error.strerror}."
            raise Refusal(cause, "Paths are relative to the folder of the table.") from None
        try:
            with soundfile.SoundFile(io.BytesIO(content)) as file:
                channels, rate = file.read(longest * file.samplerate + 1, "float32", always_2d=True), file.samplerate
        except soundfile.LibsndfileError as error:
            raise Refusal(
                f"{where}: the audio does not decode: {error.error_string}", "Save it as WAV, FLAC, MP3 or Ogg."
            ) from None
        if not len(channels) or not np.isfinite(channels).all():
            raise Refusal(f"{where}: the audio is empty, or has values that are not finite.", "Mend or remove it.")
        if len(channels) > longest * rate:
            raise Refusal(
                f"{where}: the audio is longer than the {longest} s that the model accepts.", "Cut it into parts."
            )
        return content, channels.mean(1), rate

    def symbols_in(self, text: str, where: str) -> set[int]:
        """Return the tokens of the transcript `text` that have no letter or digit.

        Refuses a transcript that is too long. `where` is its file and line, for that message.
        """
        tokens = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if len(tokens) >= self._most_tokens:
            cause = f"{where}: the transcript has {len(tokens)} tokens, but must have under {self._most_tokens}."
            raise Refusal(cause, "Cut the recording into parts.")
        return {token for token in set(tokens) if not any(map(str.isalnum, self._tokenizer.decode([token])))}

    def _set_language(self, language: str | None) -> None:
        if not language:
            raise Refusal("this model knows many languages.", "Name the transcripts' language, as in data.language=en.")
        try:
            self._tokenizer.set_prefix_tokens(str(language).lower(), "transcribe", predict_timestamps=False)
            self._tokenizer.prefix_tokens  # noqa: B018  This raises for an unknown language.
        except ValueError as error:
            raise Refusal(first_line(error).partition(" Language should")[0], "Give a code such as en or de.") from None
        self.preparation["language"] = str(language).lower()
        self.collate_settings = {"language": self.preparation["language"]}


def audio_table(
    train_path: Location | None,
    split: str,
    tokenizer: str | None,
    language: str | None = None,
    val_path: Location | None = None,
    audio_column: str | None = None,
    text_column: str | None = None,
    val_fraction: float = 0.1,
    encoding: str | None = None,
) -> Recordings:
    """Return one split of a table of recordings.

    When the table is first indexed, every recording is decoded once, so that a damaged one is found before training.

    `train_path`, `split`, `val_path`, `val_fraction` and `encoding` are as for `text_table`, and `tokenizer` and
    `language` as for `Recordings`. See also docs/text-and-speech.md.

    Args:
        audio_column: The column with each recording's path or bytes. None takes one of the usual names.
        text_column: The column with the transcript. None takes one of the usual names.

    Raises:
        Refusal: A column is missing, or a recording cannot be read, does not decode or is too long.
    """
    files, notes, rule = table_files("audio_table", train_path, val_path, split, val_fraction)
    dataset = Recordings(files, tokenizer, language)
    columns = {
        "audio_column": _choices(audio_column, _AUDIO_COLUMNS),
        "text_column": _choices(text_column, _TEXT_COLUMNS),
    }

    def read(report: IndexReport) -> Iterator[IndexedSample]:
        symbols, has_text = set[int](), False
        for table, path in enumerate(files):
            for where, (audio, text) in _rows(path, columns, encoding):
                if not isinstance(text, str | int | float):
                    raise Refusal(f"{where}: the transcript is {text!r:.60}.", "Give it a text, which may be empty.")
                text, place = tokenizers.without_surrogates(str(text)), where.removeprefix(str(path))
                content, _, _ = dataset.read_audio(audio, table, place)
                symbols |= dataset.symbols_in(text, where)
                has_text |= bool(text.strip())
                yield IndexedSample([audio, text, table, place], holdout.digest(content))
        if not has_text:
            raise Refusal(f"{locations.describe(files)} has no transcript with any text.", "Check data.text_column.")
        report.facts["symbols"] = sorted(symbols)

    index = SampleIndex(files, ("audio", columns, encoding, tokenizers.preparation(str(tokenizer))), read)
    dataset.rows = rows = index.select(rule, split, [])
    dataset.notes = notes + rows.notes
    # Whisper's generation settings suppress most symbols. Record the symbols that occur in the transcripts, so that
    # generation can allow them.
    dataset.preparation["target_symbols"] = index.facts["symbols"]
    return dataset


def unlabelled(
    path: str,
    tokenizer: str | None,
    language: str | None = None,
    audio_column: str | None = None,
    encoding: str | None = None,
) -> Recordings:
    """Return the recordings at `path` for `harness predict`.

    `path` is an audio file, a folder of audio files, or a table that lists recordings.

    `tokenizer`, `language`, `audio_column` and `encoding` are as for `audio_table`.
    """
    found = map(Path, image_files.files_at(path))
    if files := [file for file in found if file.suffix.lower() in _AUDIO_SUFFIXES]:
        dataset = Recordings(files, tokenizer, language)
        dataset.rows = [(str(file.absolute()), None, number, "") for number, file in enumerate(files)]
        return dataset
    files, notes = locations.find_files(path, "input", tables.SUFFIXES)
    dataset = Recordings(files, tokenizer, language)
    for table, file in enumerate(files):
        for where, (audio,) in _rows(file, {"audio_column": _choices(audio_column, _AUDIO_COLUMNS)}, encoding):
            dataset.rows.append((audio, None, table, where.removeprefix(str(file))))
    dataset.notes = notes
    return dataset


def _choices(given: str | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    return usual if given is None else (str(given),)


def _rows(path: Path, columns: dict[str, tuple[str, ...]], encoding: str | None) -> Iterator[tuple[str, list[Any]]]:
    """Yield the place and the cells of each row at `path`. The first cell is the audio's path or bytes.

    `columns` has an entry for each column to read. The key is the setting that names the column, such as
    "audio_column", and the value lists the names that the column may have.
    """
    rows: Any
    if records.holds_records(path):
        rows = (
            (place, [_field(record, key, names, place) for key, names in columns.items()])
            for place, record in records.read(path, encoding)
        )
    else:
        chosen = []
        for key, names in columns.items():
            if not (found := tables.first_present(path, [[name] for name in names], encoding)):
                raise Refusal(f"{path} has no column called {' or '.join(names)}.", f"Set data.{key}.")
            chosen += found
        rows = tables.read_columns(path, chosen, encoding, None)
    for place, (audio, *others) in rows:
        if isinstance(audio, dict):  # Hugging Face's Audio feature
            audio = audio.get("bytes") or audio.get("path")
        if not (isinstance(audio, str | bytes) and audio):
            raise Refusal(f"{place}: the audio is {audio!r:.60}.", "Give the path of a file, or its bytes.")
        yield place, [audio.strip() if isinstance(audio, str) else audio, *others]


def _field(record: dict[str, Any], key: str, names: tuple[str, ...], place: str) -> Any:
    name = next((name for name in names if records.find_key(name, record)), names[0])
    return records.require_field(record, name, place, f"Set data.{key}.")
