"""Reads WebDataset shards: tar files in which the members whose names agree up to the first dot form one sample."""

import json
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from harness.data.formats import image_files
from harness.errors import Refusal, first_line
from harness.files import encoding_of
from harness.liveness import heartbeat

SUFFIXES = (".tar", ".tgz")  # .tar.gz counts as .tar, since `text_files.suffix` drops the .gz.
# Maps the extension of each member that holds text to a standard field name. For example, a sample has the text of its
# .cls member under "cls", and also under "label".
_TEXT_FIELDS = {"txt": "text", "text": "text", "cls": "label", "cls2": "label", "class": "label", "label": "label"}


class MemberLocation(bytes):
    """The bytes of a member of an uncompressed tar file, together with that file's `path` and their `offset` in it.

    An index can store the location in place of the bytes.
    """

    path: Path
    offset: int


def samples(path: Path, encoding: str | None) -> Iterator[dict[str, Any]]:
    """Yield each sample of the tar file at `path` as a dict.

    The dict has the sample's name as `__key__`, and each member's content under the member's extension. JSON is parsed,
    text is decoded from `encoding`, and all other content is bytes. The sample's first text, first label and first
    image also appear as `text`, `label` and `image`. The fields of a `.json` object also appear under their own names.

    Raises `Refusal` if the file is damaged or a member cannot be decoded.
    """
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file) as archive:
            is_uncompressed = archive.fileobj is file
            for key, members in _group_members(archive).items():
                heartbeat()
                contents = {}
                for extension, member in members.items():
                    content = archive.extractfile(member).read()  # type: ignore[union-attr]
                    if is_uncompressed and member.isreg() and not member.issparse():
                        content = MemberLocation(content)
                        content.path, content.offset = path, member.offset_data
                    contents[extension] = content
                yield _decode(key, contents, path, encoding)
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError, KeyError) as error:
        cause = "not a tar file" if "could not be opened" in str(error) else first_line(error)
        raise Refusal(f"{path} is damaged or cut short: {cause}.", "Fetch or write it again.") from None


def _group_members(archive: tarfile.TarFile) -> dict[str, dict[str, tarfile.TarInfo]]:
    """Return the members by sample name and extension, and check that the archive ends properly.

    A sample's members need not be next to each other, since the `tar` command does not sort the files that it packs.
    """
    groups: dict[str, dict[str, tarfile.TarInfo]] = {}
    for member in archive:
        heartbeat()
        name = PurePosixPath(member.name)
        if member.issym():
            raise Refusal(f"{archive.name!s} holds {name} as a symbolic link.", "Pack it again with tar --dereference.")
        if (member.isreg() or member.islnk()) and not any(map(image_files.is_clutter, name.parts)):
            stem, _, extension = name.name.partition(".")
            members = groups.setdefault(str(name.with_name(stem)), {})
            if extension.lower() in members:
                raise tarfile.TarError(f"it holds {name} twice")
            members[extension.lower()] = member
    # tarfile stops without an error at a damaged or missing header, as if the archive ended there. A real end is
    # marked by a block of zeros, so check for that block.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.TarError(f"no member and no end at byte {archive.offset}")
    while block := archive.fileobj.read(2**20):
        if block.strip(b"\0"):
            cause = f"{archive.name!s} goes on after its end, as tar files joined by cat do."
            raise Refusal(cause, "List the original tar files instead.")
    return groups


def _decode(key: str, contents: dict[str, bytes], path: Path, encoding: str | None) -> dict[str, Any]:
    """Turn the contents of one sample's members, by extension, into the dict that `samples` describes."""
    sample: dict[str, Any] = {"__key__": key, **contents}
    standard_fields: dict[str, Any] = {}
    for extension, content in contents.items():
        last_part = extension.rpartition(".")[2]
        try:
            if last_part == "json":
                sample[extension] = json.loads(content)
            elif last_part in _TEXT_FIELDS:
                sample[extension] = content.decode(encoding_of(content, encoding))
        except (ValueError, LookupError, RecursionError) as error:
            cure = "Mend it." if last_part == "json" else "Set data.encoding."
            raise Refusal(f"{path}, member {key}.{extension} cannot be read: {first_line(error)}.", cure) from None
        if extension in _TEXT_FIELDS or f".{extension}" in image_files.formats_by_suffix():
            standard_fields.setdefault(_TEXT_FIELDS.get(extension, "image"), sample[extension])
    json_fields = sample["json"] if isinstance(sample.get("json"), dict) else {}
    return json_fields | standard_fields | sample
