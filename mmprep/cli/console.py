"""Progress and summaries on stderr: a bar on a terminal, plain lines in a log."""

import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING

from mmprep.jobs.progress import Progress, visible

if TYPE_CHECKING:
    from mmprep.format.manifest import Manifest

printable = visible
"""Messages quote users' data, which must not be able to steer the terminal or reorder a line."""


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class PlainProgress(Progress):
    interval = 10.0

    def start(self, label: str, total: int, done: int, unit: str) -> None:
        self.label, self.total, self.unit = label, total, unit
        self.done = self._resumed_at = self._said = done
        self._started = self._shown = time.monotonic()
        if done:
            say(f"{label}: resuming after {done:,} of {total:,} {unit}")

    def advance(self, count: int) -> None:
        self.done += count
        if time.monotonic() - self._shown >= self.interval:
            self._shown = time.monotonic()
            self.show()

    def status(self) -> str:
        rate = (self.done - self._resumed_at) / max(time.monotonic() - self._started, 1e-9)
        left = timedelta(seconds=round((self.total - self.done) / rate)) if rate else "?"
        speed = f"{rate:,.1f}" if rate >= 1 else f"{rate:.2g}"
        return f"{self.done:,}/{self.total:,} {self.unit}, {speed}/s, {left} left"

    def show(self) -> None:
        self._said = self.done
        say(f"{self.label}: {self.status()}")

    def stop(self) -> None:
        if self.done > self._said:
            self.show()

    def advise(self, lines: list[str]) -> None:
        for line in lines:
            say(f"  {line}")

    def finished(self, folder: str, manifest: "Manifest", seconds: float | None) -> None:
        from mmprep.inspect.summary import summarise

        first, *rest = summarise(folder, manifest)
        say("\n".join([f"{first} ({'current' if seconds is None else f'{seconds:.1f} s'})", *rest]))


class BarProgress(PlainProgress):
    interval = 0.1

    def start(self, label: str, total: int, done: int, unit: str) -> None:
        from rich import console, progress

        super().start(label, total, done, unit)
        self._bar = progress.Progress(
            progress.SpinnerColumn(finished_text="✓"),
            label,
            progress.BarColumn(),
            "{task.description}",
            console=console.Console(stderr=True),
        )
        self._task = self._bar.add_task(self.status(), total=total, completed=done)
        self._bar.start()

    def show(self) -> None:
        self._bar.update(self._task, completed=self.done, description=self.status())

    def stop(self) -> None:
        self.show()
        self._bar.stop()


def make_progress() -> Progress:
    return BarProgress() if sys.stderr.isatty() else PlainProgress()
