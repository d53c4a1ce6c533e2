"""Reading a user's YAML file as editors save it."""

import io
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness import charsets
from harness.errors import Refusal, first_line

_PREAMBLE = re.compile(r"(?:[ \t]*(?:---[ \t]*)?(?:[#%].*)?\n)*")  # comments, blank lines and a document's start
_PACKAGE = re.compile(r"#[ \t]*@package[ \t]+(\S+)")
_DEEPEST = 40


class YamlFile(NamedTuple):
    """Its content, the package that its header names, and any note on a guessed encoding."""

    content: Any
    package: str | None
    note: str


def read(path: Path) -> YamlFile:
    """Any usual encoding and line ending. The `# @package` line may follow other comments, or `---`."""
    try:
        with path.open("rb") as raw:
            encoding = charsets.detect(raw)
        text = path.read_text(encoding.name).rstrip("\x1a") + "\n"
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}.") from None
    except (charsets.Undecodable, UnicodeError) as error:
        raise Refusal(f"{path}, {error}.", "Save it as UTF-8.") from None
    # YAML takes a no-break space, which comes with text pasted from a page, for a part of the key or the value.
    if odd := re.search(r"^(?: *|[^#'\"\n]*[:-] ?)[\xa0\u2007\u202f\u200b\ufeff]", text, re.MULTILINE):
        line = text.count("\n", 0, odd.end()) + 1
        raise Refusal(f"{path}, line {line}: an invisible character or a no-break space.", "Type a plain space.")
    text = re.sub(r"\n---\s*\Z", "\n", text)
    package = _PACKAGE.search(_PREAMBLE.match(text)[0])  # type: ignore[index]
    note = encoding.doubt and f"{path} {encoding.doubt}; if that is wrong, save it as UTF-8"
    return YamlFile(_parsed(text, path), package and package[1], note)  # type: ignore[arg-type]


def _parsed(text: str, path: Path) -> Any:
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _DEEPEST:
                raise Refusal(f"{path}, line {event.start_mark.line + 1}: nested more than {_DEEPEST} deep.")
            if isinstance(event, yaml.ScalarEvent) and event.value and not depth:
                raise Refusal(f"{path} holds only a text.", "Write KEY: VALUE, with a space after the colon.")
        return OmegaConf.load(io.StringIO(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise Refusal(f"{path}, line {line}: {cause}.", "Use spaces, not tabs." if "\\t" in cause else "") from None
    except RecursionError:
        raise Refusal(f"{path} has an alias that refers to itself.") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise Refusal(f"{path} cannot be read: {first_line(error)}") from None
