"""Writing a checkpoint from all ranks, in the background unless told otherwise."""

import hashlib
import json
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from harness import pulse
from harness.checkpoint import dcp, dcp_metadata, folder, manifest, trust
from harness.checkpoint.dcp import Chunk, SaveItem, SaveObject
from harness.checkpoint.index import Table, Written
from harness.distributed.world import World
from harness.errors import HarnessError
from harness.files import sync
from harness.pulse import phase


class Saver:
    """Each rank writes one file. Rank 0 learns of the others' through the store, and publishes the folder."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._thread: threading.Thread | None = None
        self._own_file_done = threading.Event()
        self._error: BaseException | None = None
        self._number = 0

    def save(
        self,
        target: Path,
        items: Iterable[SaveItem | SaveObject],
        content: manifest.Manifest,
        then: Callable[[], None],
        wait: bool,
    ) -> None:
        """Collective. Write a checkpoint, and then call `then` on rank 0. Call `wait` on the previous save first."""
        self._number = pulse.announce("write a checkpoint")  # the same on all ranks, and never used again
        self._own_file_done.clear()
        if wait:
            self._write(target, dcp.copy_to_host(items), content, then)
            self.check()
            self._world.checked_barrier("finish saving")
            return
        snapshot = list(dcp.copy_to_host(items))
        snapshot.reverse()
        chunks = (snapshot.pop() for _ in range(len(snapshot)))  # frees each as it is written
        self._thread = threading.Thread(target=self._write, args=(target, chunks, content, then), daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        """Whether this rank's part of the last save has ended well. On rank 0, that is once it is published."""
        return not (self._thread and self._thread.is_alive()) and self._error is None

    def check(self) -> None:
        """Raise the error of a background write, if one failed."""
        if self._error is not None:
            raise self._error

    def wait(self) -> None:
        """Collective. Return once the last checkpoint is published."""
        if self._thread is None:
            return
        with phase("save"):
            # In two stages, so that the watchdog can tell a rank that is stuck on its file from one that waits.
            self._own_file_done.wait()
            self.check()
            self._world.checked_barrier("finish writing")
            self._thread.join()
            self._thread = None
            self.check()
            self._world.checked_barrier("finish saving")

    def linger(self) -> None:
        """Give a write under way a moment to finish, when the job is failing."""
        if self._thread is not None:
            self._thread.join(3)

    def _write(
        self, target: Path, chunks: Iterable[Chunk | SaveObject], content: manifest.Manifest, then: Callable[[], None]
    ) -> None:
        world, partial = self._world, folder.partial_path(target)
        try:
            partial.mkdir(parents=True, exist_ok=True)
            key = f"written/{self._number}"
            world.store.post(f"{key}/{world.rank}", dcp.write_chunks(partial, world.rank, chunks))
            world.store.count(key)
            self._own_file_done.set()
            if world.is_main:
                while world.store.count(key, 0) < world.size:  # waiting for a key would block the main thread's calls
                    time.sleep(0.005)
                describe(partial, [world.store.take(f"{key}/{rank}") for rank in range(world.size)], content)
                folder.publish(target)
                then()
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            self._error = HarnessError(
                f"rank {world.rank} could not write the checkpoint {target}: {error.strerror or error}.",
                "Earlier checkpoints are intact. Free some space or mend the folder, then go on with resume=auto.",
            )
        except BaseException as error:
            self._error = error
        self._own_file_done.set()


def describe(partial: Path, written: list[Written], content: manifest.Manifest) -> None:
    """On rank 0. Add the index, DCP's metadata and the manifest to the files that the ranks have written."""
    omitted = content.get("lora", {}).get("omitted", {})
    aliases = {f"model.{alias}": f"model.{name}" for alias, name in content["aliases"].items() if name not in omitted}
    table = Table.merge(written, aliases)
    files = {file.name: {"bytes": file.size, "sha256": file.sha256} for file in written}
    files |= {name: _write_file(partial / name, [data]) for name, data in table.encode().items()}
    files[dcp_metadata.NAME] = _write_file(partial / dcp_metadata.NAME, dcp_metadata.encode(table))
    _write_file(partial / manifest.NAME, [encoded := manifest.encode({**content, "files": files})])
    trust.mark_as_own(json.loads(encoded))
    for file in written:
        (partial / file.name).stat()  # fails if a rank wrote to a folder that this machine does not see


def _write_file(path: Path, pieces: Iterable[bytes]) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    with path.open("wb") as file:
        for piece in pieces:
            digest.update(piece)
            size += file.write(piece)
    sync(path)
    return {"bytes": size, "sha256": digest.hexdigest()}
