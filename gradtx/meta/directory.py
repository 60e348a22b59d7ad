"""The files of a recording. Each is complete or counts as absent, so a kill loses only time."""

import dataclasses
import json
import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gradtx.meta.host_loop import Checksums
from gradtx.meta.step import Arrays

_INDEX, _DRAFT = "recording.json", "recording.json.draft"


class Directory:
    def __init__(self, path: Any, identity: dict[str, Any], kept: list[int]) -> None:
        import orbax.checkpoint as ocp  # It takes a second, and only this class needs it.

        self.path, self._checkpointer = Path(path).expanduser().resolve(), ocp.StandardCheckpointer
        self.path.mkdir(parents=True, exist_ok=True)
        if (self.path / _INDEX).exists():
            self._index = self._read_index(identity)
        elif any(x.name != _DRAFT for x in self.path.iterdir()):
            raise ValueError(f"record: {self.path} holds other files. Pass an empty directory.")
        else:
            self._index = {"run": identity, "kept": kept}
            self.save_checksums(Checksums())
        self.kept: list[int] = self._index["kept"]
        self.checksums = Checksums(**self._index["checksums"])
        for unfinished in self.path.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(unfinished)

    def _read_index(self, identity: dict[str, Any]) -> dict[str, Any]:
        try:
            index = json.loads((self.path / _INDEX).read_text())
            differing = [name for name in identity if index["run"][name] != identity[name]]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"record: {self.path / _INDEX} is damaged. Pass an empty directory."
            ) from error
        if differing:
            raise ValueError(
                f"record: {self.path} holds another run, which differs in "
                f"{' and '.join(differing)}. Pass an empty directory."
            )
        return index

    def save_checksums(self, checksums: Checksums) -> None:
        self._index["checksums"] = dataclasses.asdict(checksums)
        (self.path / _DRAFT).write_text(json.dumps(self._index))
        (self.path / _DRAFT).replace(self.path / _INDEX)

    def save(self, name: str, arrays: Arrays) -> None:
        """Arrays on the host, any of which may be `None`."""
        contents = _contents(arrays)
        with self._checkpointer() as checkpointer:
            checkpointer.save(self.path / name, contents | {"crc": _crc(contents)}, force=True)

    def load(self, name: str, like: Arrays) -> Arrays | None:
        """`None` if it is absent or damaged."""
        if not (self.path / name).exists():
            return None
        try:
            with self._checkpointer() as checkpointer:
                found = checkpointer.restore(self.path / name, _contents(like) | {"crc": 0})
        except Exception:  # Orbax and TensorStore raise many kinds, and the arrays can be redone.
            return None
        if found.pop("crc") != _crc(found):
            return None
        return [np.asarray(found[str(n)]) if str(n) in found else x for n, x in enumerate(like)]

    def remove(self, pattern: str, keep: str = "") -> None:
        for path in self.path.glob(pattern):
            if path.name != keep:
                shutil.rmtree(path)


def _contents(arrays: Arrays) -> dict[str, Any]:
    # Orbax refuses empty arrays.
    return {str(n): x for n, x in enumerate(arrays) if x is not None and x.size}


def _crc(contents: dict[str, Any]) -> int:
    return sum(zlib.crc32(np.asarray(x).tobytes()) for x in contents.values())
