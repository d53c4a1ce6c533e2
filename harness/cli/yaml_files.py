"""Reads a user's YAML file in any encoding that editors commonly save, and reports errors with their line numbers."""

import io
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.errors import Refusal, first_line
from harness.files import encoding_of

_PREAMBLE = re.compile(r"(?:[ \t]*(?:---[ \t]*)?(?:[#%].*)?\n)*")  # Comments, blank lines, directives and `---`.
_PACKAGE = re.compile(r"#[ \t]*@package[ \t]+(\S+)")


class YamlFile(NamedTuple):
    """A file's `content` as an OmegaConf container, and the `package` in its `# @package` line, if it has one."""

    content: Any
    package: str | None


def read(path: Path) -> YamlFile:
    """Read the file at `path`, as UTF-8 unless it has a byte-order mark.

    Unlike Hydra's own reader, this one also finds a `# @package` line that follows other comments or `---`.

    Raises:
        Refusal: The file cannot be read, or is not valid YAML.
    """
    try:
        text = path.read_text(encoding_of(path.read_bytes())).rstrip("\x1a") + "\n"  # DOS ends files with \x1a.
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise Refusal(f"{path}, line {line}: not valid {error.encoding}.", "Save it as UTF-8.") from None
    # Text pasted from a web page may have a no-break space, which YAML would take for a part of the key or the value.
    if odd := re.search(r"^(?: *|[^#'\"\n]*[:-] ?)[\xa0\u2007\u202f\u200b\ufeff]", text, re.MULTILINE):
        line = text.count("\n", 0, odd.end()) + 1
        raise Refusal(f"{path}, line {line}: an invisible character or a no-break space.", "Type a plain space.")
    text = re.sub(r"\n---\s*\Z", "\n", text)  # A closing `---` would start a second document.
    package = _PACKAGE.search(_PREAMBLE.match(text)[0])  # type: ignore[index]
    return YamlFile(_parsed(text, path), package and package[1])  # type: ignore[arg-type]


def _parsed(text: str, path: Path) -> Any:
    try:
        content = OmegaConf.load(io.StringIO(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise Refusal(f"{path}, line {line}: {cause}.", "Use spaces, not tabs." if "\\t" in cause else "") from None
    except RecursionError:
        raise Refusal(f"{path} is nested more than Python allows, or has an alias that refers to itself.") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise Refusal(f"{path} cannot be read: {first_line(error)}") from None
    if any(":" in str(key) for key in content if isinstance(content, DictConfig)):
        raise Refusal(f"{path} has a key with a colon in it.", "Write KEY: VALUE, with a space after the colon.")
    return content
