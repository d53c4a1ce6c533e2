"""Reads files in CoNLL's layout: a word and its annotations on each line, and an empty line after each sentence."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from harness.data.formats import text_files
from harness.errors import Refusal

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".txt", ".tsv")
Line = tuple[str, list[str]]  # the line's place in the file, for messages, and its cells
# Not every line that starts with "#" is a comment: "# O" is the word "#" with the tag O.
_COMMENT = re.compile(r"# (new(doc|par)\b|.+ =( |$))")
_SPAN_OF_WORDS = re.compile(r"\d+[-.]\d+")  # CoNLL-U numbers a contraction 3-4, and an omitted word 3.1.


def sentences(path: Path, encoding: str | None) -> Iterator[list[Line]]:
    """Yield the lines of each sentence in the file at `path`, read in `encoding`. Comments are left out.

    Cells are separated by tabs, or by spaces on a line that has no tab.

    Raises:
        Refusal: A line has a different number of cells than the line of the file's first word.
    """
    width = 0
    with text_files.open_text(path, encoding) as file:
        numbered = enumerate((line.strip(" \t\n\ufeff\x1a") for line in text_files.lines(file, path)), start=1)
        for has_text, block in itertools.groupby(numbered, lambda item: bool(item[1])):
            lines: list[Line] = []
            for number, line in block if has_text else []:
                cells = [cell.strip(" ") for cell in re.split("\t+" if "\t" in line else " +", line)]
                is_span = len(cells) == 10 and _SPAN_OF_WORDS.fullmatch(cells[0])
                if cells[0] == "-DOCSTART-" or is_span or (not lines and _COMMENT.match(line)):
                    continue
                width = width or len(cells)
                if len(cells) != width:
                    cause = f"{path}, line {number}: {len(cells)} column(s), but the file's first word has {width}."
                    raise Refusal(
                        cause, "Give each word one tag, and separate the columns by tabs if a word has a space."
                    )
                lines.append((f"{path}, line {number}", cells))
            if lines:
                yield lines
