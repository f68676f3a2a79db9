"""Evaluation episodes as videos that a browser plays, or in a window."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from common.errors import RunError, UsageError
from common.flags import Flags

SHORTEST_SIDE = 160


def picture(rendered: Any) -> np.ndarray:
    """What render() gave, as bytes of red, green and blue, and large enough to watch."""
    frame = np.atleast_3d(rendered)[..., :3]
    if frame.dtype != np.uint8:
        frame = (frame * (255 if frame.max() <= 1 else 1)).round().clip(0, 255).astype(np.uint8)
    times = -(-SHORTEST_SIDE // min(frame.shape[:2]))
    return frame.repeat(times, axis=0).repeat(times, axis=1).repeat(3 // frame.shape[2], axis=2)


def open_display() -> Any:
    """pygame, if it has a screen to draw on."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
    import pygame

    try:
        pygame.display.init()
        if pygame.display.get_driver() not in ("dummy", "offscreen"):
            return pygame
    except pygame.error:
        pass
    raise UsageError("--render needs a display, and there is none; --capture-video writes the episodes to files")


class Window:
    def __init__(self, title: str, fps: float) -> None:
        self.pygame, self.fps = open_display(), fps
        self.clock = self.pygame.time.Clock()
        self.pygame.display.set_caption(title)
        self.screen: Any = None
        self.open = True

    def add(self, frame: np.ndarray) -> None:
        """Show a frame, at the task's own speed. Once the window is closed, the episodes go on unseen."""
        if not self.open:
            return
        height, width, _ = frame.shape
        size = (width * max(1, 640 // height), height * max(1, 640 // height))
        self.screen = self.screen or self.pygame.display.set_mode(size)
        self.pygame.transform.scale(
            self.pygame.surfarray.make_surface(frame.swapaxes(0, 1)).convert(), size, self.screen
        )
        self.pygame.display.flip()
        self.clock.tick(self.fps)
        if any(event.type == self.pygame.QUIT for event in self.pygame.event.get()):
            self.close()

    def cut(self) -> None:
        pass

    def close(self) -> None:
        self.open = False
        self.pygame.display.quit()


def open_writer(path: Path, fps: float, size: tuple[int, ...]) -> cv2.VideoWriter:
    """OpenCV writes VP8 well, but first prints that it is "not supported", straight to the error stream."""
    errors = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        return cv2.VideoWriter(str(path.resolve()), cv2.VideoWriter.fourcc(*"VP80"), fps, size)
    finally:
        os.dup2(errors, 2)
        os.close(errors)


class Recorder:
    """One VP8 file for each episode: STEM-episode-1.webm, and so on."""

    def __init__(self, stem: Path, fps: float) -> None:
        self.stem, self.fps = stem, fps
        self.paths: list[Path] = []
        self.writer: cv2.VideoWriter | None = None
        self.scratch = tempfile.TemporaryDirectory()  # OpenCV aborts on a path that is not UTF-8
        self.draft = Path(self.scratch.name, "draft.webm")

    def add(self, frame: np.ndarray) -> None:
        if not self.writer:
            self.writer = open_writer(self.draft, self.fps, frame.shape[1::-1])
            if not self.writer.isOpened():
                raise RunError("OpenCV cannot write VP8")
        self.writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def cut(self) -> None:
        writer, self.writer = self.writer, None
        if writer:
            writer.release()
            path = self.stem.with_name(f"{self.stem.name}-episode-{len(self.paths) + 1}.webm")
            path.parent.mkdir(exist_ok=True)
            shutil.move(self.draft, path)
            self.paths.append(path)

    def close(self) -> None:
        with self.scratch:
            self.cut()


class Viewers:
    """The recorder and the window, whichever are asked for. Trouble with them never costs the evaluation."""

    def __init__(self, args: Flags, stem: Path, fps: float) -> None:
        recorder = Recorder(stem, fps) if args.capture_video else None
        self.videos = recorder.paths if recorder else []
        self.open = list(filter(None, [recorder, Window(args.env_id, fps) if args.render else None]))

    def add(self, render: Callable[[], Any], episode_start: bool) -> None:
        try:
            frame = picture(render())
            for viewer in self.open:
                if episode_start:
                    viewer.cut()
                viewer.add(frame)
        except Exception as error:
            print(f"The video failed ({error!r}); the evaluation goes on without it")
            self.close()

    def close(self) -> None:
        while self.open:
            try:
                self.open.pop().close()
            except OSError as error:
                print(f"The video cannot be written: {error}")
