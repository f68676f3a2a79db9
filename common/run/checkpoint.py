"""Checkpoints: atomic, checked when read, and with each frame of a ring written once."""

import io
import math
import pickle
import zipfile
from compression import zstd
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from common.envs.obs import Obs
from common.errors import UsageError
from common.run import folder

PIECE_BYTES = 2**26  # frames are compressed and restored this much at a time, never as a second whole copy
COMPRESSION: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}
DAMAGE = (
    OSError,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    zipfile.BadZipFile,
    pickle.UnpicklingError,
    zstd.ZstdError,
)


@runtime_checkable
class Ring(Protocol):
    """Frames that are written lap after lap: frame i is row i % capacity, and `count` is the next i."""

    frames: Obs
    count: int
    if_lost: str  # what the user can do when the saved frames are damaged


def write(path: Path, content: Any) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    folder.write(path, buffer.getbuffer())


def read(path: Path) -> Any:
    """Tensors and plain data, on the CPU. Nothing in the file is run."""
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch does not look at the checksums that it writes
            raise zipfile.BadZipFile("a checksum does not match")
    return torch.load(path, map_location="cpu", weights_only=True)


def brief(error: Exception) -> str:
    if isinstance(error, pickle.UnpicklingError):
        return "it holds more than tensors and plain data"
    return " ".join(str(error).split())[:300]


def load_weights(network: nn.Module, path: Path, given_as: str, weights: dict[str, Tensor] | None = None) -> None:
    """Load the `weights` that came from `path` or, with none given, its model.pt."""
    try:
        network.load_state_dict(weights or read(path / "model.pt" if path.is_dir() else path))
    except (*DAMAGE, TypeError) as error:
        raise UsageError(
            f"{given_as} {path} holds no weights for the network that these flags describe: {brief(error)}"
        ) from None


class Checkpoints:
    """step-N.pt for each of the newest few, beside the frames-START-STOP.zst pieces that they share."""

    def __init__(self, run_dir: Path, keep: int) -> None:
        self.path, self.keep = run_dir / "checkpoints", keep
        self.pieces: dict[int, list[tuple[int, int]]] = {}  # the spans of frames that each kept checkpoint needs

    def file(self, step: int) -> Path:
        return self.path / f"step-{step:012d}.pt"

    def piece(self, start: int, stop: int) -> Path:
        return self.path / f"frames-{start:012d}-{stop:012d}.zst"

    def newest_first(self) -> list[Path]:
        return sorted(self.path.glob("step-*.pt"), reverse=True)

    def newest_step(self) -> int:
        return int(paths[0].stem.removeprefix("step-")) if (paths := self.newest_first()) else 0

    def save(self, step: int, state: dict[str, Any], ring: Ring | None) -> None:
        """The .pt file comes last, so a checkpoint that exists has all of its pieces."""
        self.path.mkdir(exist_ok=True)
        self.pieces[step] = self.save_frames(ring) if ring else []
        self.pieces = dict(sorted(self.pieces.items())[-self.keep :])
        write(
            self.file(step),
            state | {"format_version": folder.FORMAT_VERSION, "global_step": step, "pieces": self.pieces},
        )

        needed = {
            *map(self.file, self.pieces),
            *(self.piece(*span) for spans in self.pieces.values() for span in spans),
        }
        for path in [*self.path.glob("step-*"), *self.path.glob("frames-*")]:
            if path not in needed:
                path.unlink()

    def save_frames(self, ring: Ring) -> list[tuple[int, int]]:
        """Write the frames that are new since the last checkpoint, and return the spans that hold the whole ring."""
        capacity, oldest = len(ring.frames), ring.count - len(ring.frames)
        most = math.ceil(PIECE_BYTES / sum(block.nbytes for block in rows(ring, 0, 1)))
        spans = [span for span in self.pieces[max(self.pieces)] if span[1] > oldest] if self.pieces else []
        start = spans[-1][1] if spans else max(0, oldest)
        while start < ring.count:
            stop = min(ring.count, start + most, (start // capacity + 1) * capacity)
            compressor = zstd.ZstdCompressor(options=COMPRESSION)
            chunks = [compressor.compress(block.cpu().numpy().ravel().data) for block in rows(ring, start, stop)]
            folder.write(self.piece(start, stop), b"".join([*chunks, compressor.flush()]))
            spans.append((start, stop))
            start = stop
        return spans

    def load(self, ring: Ring | None = None) -> dict[str, Any] | None:
        """The newest checkpoint that is whole, with its frames put into `ring`; None for a run that has none yet."""
        paths = self.newest_first()
        damaged, cure = [], "use a new --run-dir"
        for path in paths:
            try:
                state: dict[str, Any] = read(path)
                folder.check_format(path, state)
                spans = state["pieces"][state["global_step"]]
                if ring:
                    cure = ring.if_lost
                    self.load_frames(ring, spans)
            except DAMAGE as error:
                if path == paths[-1]:
                    raise UsageError(f"no checkpoint in {self.path} is whole ({brief(error)}); {cure}") from None
                damaged.append(f"{path} is damaged ({brief(error)}); falling back to the checkpoint before it\n")
            else:
                print(*damaged, sep="", end="")
                self.pieces = state["pieces"]
                return state
        return None

    def load_frames(self, ring: Ring, spans: list[tuple[int, int]]) -> None:
        for start, stop in spans:
            decompressor = zstd.ZstdDecompressor()
            data = bytearray(decompressor.decompress(self.piece(start, stop).read_bytes()))
            if not decompressor.eof:
                raise EOFError(f"{self.piece(start, stop).name} is cut short")
            blocks = rows(ring, start, stop)
            parts = torch.frombuffer(data, dtype=torch.uint8).split([block.nbytes for block in blocks])
            for block, part in zip(blocks, parts, strict=True):
                block.view(-1).view(torch.uint8).copy_(part)


def rows(ring: Ring, start: int, stop: int) -> list[Tensor]:
    """Views of frames start to stop, which lie within one lap."""
    return [
        array[start % len(array) :][: stop - start]
        for array in (ring.frames.image, ring.frames.vector)
        if array.numel()
    ]


def load_latest(network: nn.Module, run_dir: Path) -> int:
    """Load a run's final weights or, if it is unfinished, those of its newest checkpoint. Returns their step."""
    if result := folder.read_json(run_dir / "result.json"):
        load_weights(network, run_dir, "--run-dir")
        return int(result["global_step"])
    if not (state := Checkpoints(run_dir, keep=1).load()):
        raise UsageError(f"the run in {run_dir} has saved no weights yet")
    load_weights(network, run_dir, "--run-dir", state["network"])
    return int(state["global_step"])
