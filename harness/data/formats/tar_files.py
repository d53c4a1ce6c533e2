"""Reading WebDataset shards: tar files in which a sample is the members that share a name up to its first dot."""

import json
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from harness.data.formats import image_files
from harness.errors import Refusal, first_line
from harness.pulse import heartbeat

SUFFIXES = (".tar", ".tgz")  # and .tar.gz
_TEXTS = {"txt": "text", "text": "text", "cls": "label", "cls2": "label", "class": "label", "label": "label"}


class Stored(bytes):
    """A member's content, with the place in an uncompressed shard from which it can be read again."""

    path: Path
    offset: int


def samples(path: Path, encoding: str | None) -> Iterator[dict[str, Any]]:
    """Each sample's `__key__`, and its members by extension: texts and JSON decoded, and the others as bytes.

    The fields of a JSON object are there too, and the usual members also as `text`, `label` and `image`.
    """
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file) as archive:
            for key, members in _by_key(archive).items():
                heartbeat()
                contents = {}
                for kind, member in members.items():
                    contents[kind] = content = archive.extractfile(member).read()  # type: ignore[union-attr]
                    if archive.fileobj is file and member.isreg() and not member.issparse():
                        contents[kind] = stored = Stored(content)
                        stored.path, stored.offset = path, member.offset_data
                yield _decoded(key, contents, path, encoding)
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError, KeyError) as error:
        cause = "not a tar file" if "could not be opened" in str(error) else first_line(error)
        raise Refusal(f"{path} is damaged or cut short: {cause}.", "Fetch or write it again.") from None


def _by_key(archive: tarfile.TarFile) -> dict[str, dict[str, tarfile.TarInfo]]:
    """A sample's members need not be neighbours, as `tar` itself does not sort them."""
    found: dict[str, dict[str, tarfile.TarInfo]] = {}
    for member in archive:
        heartbeat()
        name = PurePosixPath(member.name)
        if member.issym():
            raise Refusal(f"{archive.name!s} holds {name} as a symbolic link.", "Pack it again with tar --dereference.")
        if (member.isreg() or member.islnk()) and not any(map(image_files.is_clutter, name.parts)):
            stem, _, kind = name.name.partition(".")
            if kind.lower() in (members := found.setdefault(str(name.with_name(stem)), {})):
                raise tarfile.TarError(f"it holds {name} twice")
            members[kind.lower()] = member
    # tarfile takes a damaged or missing header for the archive's end, which is in fact a block of zeros.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.TarError(f"no member and no end at byte {archive.offset}")
    if any(block.strip(b"\0") for block in iter(lambda: archive.fileobj.read(2**20), b"")):
        raise Refusal(
            f"{archive.name!s} goes on after its end, as tar files joined by cat do.", "Name them one by one."
        )
    return found


def _decoded(key: str, contents: dict[str, bytes], path: Path, encoding: str | None) -> dict[str, Any]:
    sample: dict[str, Any] = {"__key__": key}
    usual: dict[str, Any] = {}
    for kind, content in contents.items():
        last = kind.rpartition(".")[2]
        try:
            if last == "json":
                sample[kind] = json.loads(content)
            else:
                sample[kind] = content.decode(encoding or "utf-8-sig") if last in _TEXTS else content
        except (ValueError, LookupError, RecursionError) as error:
            cure = "Mend it." if last == "json" else "Set data.encoding."
            raise Refusal(f"{path}, member {key}.{kind} cannot be read: {first_line(error)}.", cure) from None
        if kind in _TEXTS or image_files.is_image(f"a.{kind}" if "." not in kind else ""):
            usual.setdefault(_TEXTS.get(kind, "image"), sample[kind])
    return (sample["json"] if isinstance(sample.get("json"), dict) else {}) | usual | sample
