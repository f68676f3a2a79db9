"""Evaluation games as videos that a browser plays, or in a window."""

import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from common.errors import Failed, Refused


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
    raise Refused("--render needs a display, and there is none; --capture-video writes the games to files")


class Window:
    def __init__(self, title: str, fps: float) -> None:
        self.pygame, self.fps = open_display(), fps
        self.clock = self.pygame.time.Clock()
        self.pygame.display.set_caption(title)
        self.screen: Any = None
        self.open = True

    def add(self, frame: np.ndarray) -> None:
        """Show a frame, at the game's own speed. Once the window is closed, the games go on unseen."""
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


class Film:
    """One VP8 file for each game: STEM-game-1.webm, and so on."""

    def __init__(self, stem: Path, fps: float) -> None:
        self.stem, self.fps = stem, fps
        self.paths: list[Path] = []
        self.writer: cv2.VideoWriter | None = None

    def add(self, frame: np.ndarray) -> None:
        if not self.writer:
            path = self.stem.with_name(f"{self.stem.name}-game-{len(self.paths) + 1}.webm")
            path.parent.mkdir(exist_ok=True)
            self.writer = open_writer(path, self.fps, frame.shape[1::-1])
            if not self.writer.isOpened():
                raise Failed(f"OpenCV cannot write the video {path}")
            self.paths.append(path)
        self.writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def cut(self) -> None:
        if self.writer:
            self.writer.release()
        self.writer = None

    def close(self) -> None:
        self.cut()
