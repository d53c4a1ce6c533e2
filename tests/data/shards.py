"""Writing the files that the tests of corpora read."""

import io
import json
import random
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def sentences(count, tag="a", words=6):
    draw = random.Random(tag)
    return [f"{tag}{at} " + " ".join(f"{draw.getrandbits(24):x}" for _ in range(words)) for at in range(count)]


def picture(seed):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def write_tar(path, members):
    """`members` are pairs of a name, and bytes, text or JSON values."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if str(path).endswith("gz") else "w") as archive:
        for name, value in members:
            content = (
                value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()
            )
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_rows(path, rows):
    """Write the rows in the format that the suffix of `path` names."""
    path, table = Path(path), pa.Table.from_pylist(rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=7)
    elif path.suffix in (".arrow", ".feather"):
        with (pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file)(str(path), table.schema) as writer:
            writer.write_table(table, 7)
    elif ".tar" in path.suffixes:
        write_tar(path, [(f"{at:04d}.json", row) for at, row in enumerate(rows)])
    else:
        path.write_text(json.dumps(rows, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return str(path)


def all_of(dataset):
    return [dataset[index] for index in range(len(dataset))]
