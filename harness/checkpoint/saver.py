"""Writing a checkpoint from all ranks, usually in a background thread.

Each rank writes one data file, and reports to rank 0 which *chunks*, or rectangular parts of tensors, the file holds.
The reports go through the job's key-value store, so the background thread needs no process group. Rank 0 then adds the
index, DCP's metadata and the manifest, and *publishes* the checkpoint by renaming its hidden folder to `step-N`.
"""

import hashlib
import json
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from harness import liveness
from harness.checkpoint import folder, trust
from harness.checkpoint.format import dcp, dcp_metadata, manifest
from harness.checkpoint.format.dcp import Chunk, SaveItem, SaveObject
from harness.checkpoint.format.index import ChunkTable, WrittenFile
from harness.distributed.world import World
from harness.errors import HarnessError
from harness.files import sync
from harness.liveness import phase


class Saver:
    """This rank's part in writing checkpoints, one at a time, together with the other ranks of `world`."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._thread: threading.Thread | None = None
        self._data_file_done = threading.Event()
        self._error: BaseException | None = None
        self._save_id = 0

    def save(
        self,
        target: Path,
        items: Iterable[SaveItem | SaveObject],
        content: manifest.Manifest,
        then: Callable[[], None],
        wait: bool,
    ) -> None:
        """Collective. Write a checkpoint. The caller must first wait for the previous save with `Saver.wait`.

        Args:
            target: The checkpoint's folder.
            items: This rank's part of the state. It is copied or written before this call returns.
            content: The manifest, apart from the list of files.
            then: Called on rank 0 once the checkpoint is published. The call comes from the thread that did the
                writing.
            wait: Whether to write in the calling thread. The call then blocks, but needs no full copy of `items` in
                host memory.

        Raises:
            HarnessError: `wait` is true, and the write failed.
        """
        self._save_id = liveness.announce("write a checkpoint")  # The id is equal on all ranks, and never reused.
        self._data_file_done.clear()
        if wait:
            self._write(target, dcp.copy_to_host(items), content, then)
            self.check()
            self._world.checked_barrier("finish saving")
            return
        snapshot = list(dcp.copy_to_host(items))
        snapshot.reverse()
        chunks = (snapshot.pop() for _ in range(len(snapshot)))  # Frees each chunk once it is written.
        self._thread = threading.Thread(target=self._write, args=(target, chunks, content, then), daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        """Whether this rank's part of the last save has succeeded. Rank 0's part includes publishing."""
        return not (self._thread and self._thread.is_alive()) and self._error is None

    def check(self) -> None:
        """Raise the error of a background write, if one failed."""
        if self._error is not None:
            raise self._error

    def wait(self) -> None:
        """Collective. Wait until the last checkpoint is published. Raise this rank's error if its write failed."""
        if self._thread is None:
            return
        with phase("save"):
            # First wait for this rank's own file, and only then for the other ranks. The watchdog can thus tell a rank
            # that is stuck on its file from a rank that only waits for the others.
            self._data_file_done.wait()
            self.check()
            self._world.checked_barrier("finish writing")
            self._thread.join()
            self._thread = None
            self.check()
            self._world.checked_barrier("finish saving")

    def wait_briefly(self) -> None:
        """Give a running write a few seconds to finish. This is called when the job is failing."""
        if self._thread is not None:
            self._thread.join(3)

    def _write(
        self, target: Path, chunks: Iterable[Chunk | SaveObject], content: manifest.Manifest, then: Callable[[], None]
    ) -> None:
        """Write this rank's file, and on rank 0 publish the checkpoint. An error is stored for `check` to raise."""
        world, partial = self._world, folder.partial_path(target)
        try:
            partial.mkdir(parents=True, exist_ok=True)
            key = f"written/{self._save_id}"
            world.store.post(f"{key}/{world.rank}", dcp.write_chunks(partial, world.rank, chunks))
            world.store.count(key)
            self._data_file_done.set()
            if world.is_main:
                # Poll the counter. This thread shares its connection to the store with the main thread, so a blocking
                # wait for a key would also block the main thread's calls.
                while world.store.count(key, 0) < world.size:
                    time.sleep(0.005)
                write_metadata(partial, [world.store.take(f"{key}/{rank}") for rank in range(world.size)], content)
                folder.publish(target)
                then()
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            self._error = HarnessError(
                f"rank {world.rank} could not write the checkpoint {target}: {error.strerror or error}.",
                "Earlier checkpoints are intact. Free some space or repair the folder, then go on with resume=auto.",
            )
        except BaseException as error:
            self._error = error
        self._data_file_done.set()


def write_metadata(partial: Path, written: list[WrittenFile], content: manifest.Manifest) -> None:
    """Add the index, DCP's metadata and the manifest to the ranks' data files. Only rank 0 calls this.

    Args:
        partial: The hidden folder in which the checkpoint is being written.
        written: Each rank's report of its data file, in rank order.
        content: The manifest, apart from the list of files.
    """
    omitted = content.get("lora", {}).get("omitted", {})
    aliases = {f"model.{alias}": f"model.{name}" for alias, name in content["aliases"].items() if name not in omitted}
    table = ChunkTable.merge(written, aliases)
    files = {file.name: {"bytes": file.size, "sha256": file.sha256} for file in written}
    files |= {name: _write_file(partial / name, [data]) for name, data in table.encode().items()}
    files[dcp_metadata.NAME] = _write_file(partial / dcp_metadata.NAME, dcp_metadata.encode(table))
    encoded = manifest.encode(content | {"files": files})
    _write_file(partial / manifest.NAME, [encoded])
    trust.mark_as_own(json.loads(encoded))
    for file in written:
        (partial / file.name).stat()  # This fails if the ranks share no file system, so the file is not here.


def _write_file(path: Path, pieces: Iterable[bytes]) -> dict[str, Any]:
    """Write and sync a file, and return its entry for the manifest's `files`."""
    digest, size = hashlib.sha256(), 0
    with path.open("wb") as file:
        for piece in pieces:
            digest.update(piece)
            size += file.write(piece)
    sync(path)
    return {"bytes": size, "sha256": digest.hexdigest()}
