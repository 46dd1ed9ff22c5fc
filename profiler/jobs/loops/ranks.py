"""Gives the ranks of a distributed script one schedule, and brings their recordings to rank 0.

It uses the job's key-value store, so the script's own collectives are never disturbed. No rank ever
waits for another within a step.
"""

import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch

from profiler.jobs.loops.schedule import Schedule
from profiler.torch_compat import distributed_store

_CHUNK_BYTES = 4 << 20  # The store refuses much larger values.
_POLL_S = 0.05


class Ranks:
    """Creating it announces this rank. Outside a distributed job, `rank` is None."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._store = scratch, distributed_store()
        self._is_gone = False
        self._in_step = self._store is not None  # Ranks with no process group go their own ways.
        self._prefix = f"fuseprof/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        rank, self._count = _variable("RANK", 0), _variable("WORLD_SIZE", 1)
        if self._in_step:
            rank, self._count = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self.rank = rank if self._count > 1 else None
        if self.rank is None:
            self._store = None
        elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # This outlives the ranks.
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self._store = torch.distributed.TCPStore(*address)
        with self._using() as store:
            if store:
                store.set(self._key("here", rank), scratch.name)

    def share(self, kind: str, own: Schedule | None) -> Schedule | None:
        """Returns the schedule of the first rank that had one for this kind of step."""
        key = self._key("schedule", kind)
        with self._using() as store:
            if store and self._in_step and (own or store.check([key])):
                agreed = store.compare_set(key, "", msgspec.json.encode(own))
                return msgspec.json.decode(agreed, type=Schedule)
        return own

    @property
    def has_store(self) -> bool:
        """Whether this is one of several ranks, and can still reach the others."""
        return self._store is not None and not self._is_gone

    def settle(self, topic: str, value: bytes) -> bytes | None:
        """Offers a value, and returns the first that any rank has offered for this topic."""
        with self._using() as store:
            return store.compare_set(self._key("settled", topic), "", value) if store else None
        return None

    def settled(self, topic: str) -> bytes | None:
        """Returns the value for this topic, if a rank has offered one."""
        key = self._key("settled", topic)
        with self._using() as store:
            return store.get(key) if store and store.check([key]) else None
        return None

    def arrive(self, topic: str, count: int) -> bool:
        """Adds to the count of the ranks at a meeting, and returns whether all are there."""
        with self._using() as store:
            return bool(store and store.add(self._key("arrived", topic), count) >= self._count)
        return False

    def elsewhere(self) -> list[int]:
        """Lists the ranks that have announced themselves under another fuseprof command."""
        with self._using() as store:
            keys = {rank: self._key("here", rank) for rank in range(self._count if store else 0)}
            known = {rank: store.get(key) for rank, key in keys.items() if store.check([key])}
            return [rank for rank, name in known.items() if name != self._scratch.name.encode()]
        return []

    def send(self, key: str) -> None:
        """Leaves this process's files for rank 0, unless that has them in its own folder."""
        with self._using() as store:
            if not store or (store.check([self._key("here", 0)]) and 0 not in self.elsewhere()):
                return
            # The record comes last, so that rank 0 never has one without its traces.
            names = [*self._scratch.glob(f"{key}-*"), *self._scratch.glob(f"{key}.raw")]
            files = {file.name: file.read_bytes() for file in names}
            content = zlib.compress(msgspec.msgpack.encode(files), 1)
            starts = range(0, len(content), _CHUNK_BYTES)
            for index, start in enumerate(starts):
                store.set(
                    self._key("files", self.rank, index), content[start : start + _CHUNK_BYTES]
                )
            store.set(self._key("files", self.rank), str(len(starts)))

    def receive(self, in_time: Callable[[], bool]) -> None:
        """On rank 0, stores what the ranks elsewhere send, for as long as `in_time` holds."""
        with self._using() as store:
            if not store or self.rank != 0:
                return
            for rank in self.elsewhere():
                key = self._key("files", rank)
                count = int(store.get(key)) if self._appears(key, in_time) else 0
                if chunks := [store.get(self._key("files", rank, at)) for at in range(count)]:
                    self._unpack(zlib.decompress(b"".join(chunks)))
            store.set(self._key("gathered"), "")

    def wait_for_gathering(self, in_time: Callable[[], bool]) -> None:
        """Returns once rank 0, if it is elsewhere, has the files of every rank."""
        with self._using():
            if 0 in self.elsewhere():
                self._appears(self._key("gathered"), in_time)

    def _appears(self, key: str, in_time: Callable[[], bool]) -> bool:
        """The store's own `wait` would hold up every other use of it."""
        while not (found := self._store.check([key])) and in_time():
            time.sleep(_POLL_S)
        return bool(found)

    def _unpack(self, content: bytes) -> None:
        for name, data in msgspec.msgpack.decode(content, type=dict[str, bytes]).items():
            partial = self._scratch / "receiving"
            partial.write_bytes(data)
            partial.replace(self._scratch / Path(name).name)

    def all_vote_to_stop(self, change: int) -> bool:
        """Adds or withdraws this rank's vote, and returns whether every rank had voted."""
        with self._using() as store:
            keys = (self._key("here", rank) for rank in range(self._count))
            voters = sum(store.check([key]) for key in keys) if store else 0
            votes = store.add(self._key("votes"), change) if store else 0
            if change < 0 and votes - change >= voters and store:
                votes = store.add(self._key("votes"), -change)  # Others may have acted on it.
            return votes >= voters
        return True  # The store has gone with a rank that was stopped.

    def _key(self, *parts: object) -> str:
        return "/".join(map(str, (self._prefix, *parts)))

    @contextmanager
    def _using(self) -> Iterator[Any]:
        try:
            yield None if self._is_gone else self._store
        except RuntimeError:  # The store has gone, so this rank goes on alone.
            self._is_gone = True


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default
