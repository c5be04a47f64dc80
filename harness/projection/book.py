"""How far each projection of a run has got, as part of the run's fold."""

from dataclasses import dataclass, field

from harness.log.events import Projected, ProjectionFailed, Record, Reproject


@dataclass(slots=True)
class Progress:
    count: int = 0
    """How many events the projection has handled."""
    seq: int = 0
    """The latest of them."""
    failures: int = 0
    retry_at: int = 0
    error: str = ""


@dataclass(slots=True)
class Book:
    count: int = 0
    """How many events there are to project."""
    progress: dict[str, Progress] = field(default_factory=dict)

    def of(self, name: str) -> Progress:
        return self.progress.get(name) or Progress()

    def apply(self, record: Record) -> None:
        if isinstance(record, Projected):
            self.progress[record.name] = Progress(record.count, record.seq)
        elif isinstance(record, ProjectionFailed):
            at = self.of(record.name)
            self.progress[record.name] = Progress(
                at.count, at.seq, at.failures + 1, record.retry_at, record.error
            )
        elif isinstance(record, Reproject):
            self.progress.pop(record.name, None)
