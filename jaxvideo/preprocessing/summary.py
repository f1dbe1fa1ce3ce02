"""What `preprocess` returns and prints."""

from dataclasses import dataclass, field

from jaxvideo.preprocessing.store import REPORT
from jaxvideo.storage import AnyPath


@dataclass(frozen=True)
class Summary:
    output: AnyPath
    rows: int
    """In the dataset now."""
    encoded: int
    """By this run."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each unusable file was left out."""
    buckets: dict[tuple[int, int, int], int] = field(default_factory=dict)
    """Rows of each (frames, height, width); empty for prompts."""
    mute: int = 0
    """Rows without sound, for a model that has some."""
    omissions: list[str] = field(default_factory=list)
    """How much of the inputs was cut, cropped or enlarged, and which option would keep it."""
    set_aside: int = 0
    """Files or prompts that this run found gone or unusable, and whose rows it took out."""
    restored: int = 0
    """Those whose rows it brought back."""

    def __str__(self) -> str:
        lines = [f"{self.output} holds {self.rows} rows, {self.encoded} of them new."]
        for (frames, height, width), rows in self.buckets.items():
            lines.append(f"  {rows} of {width}x{height}, {frames} frames")
        if self.set_aside or self.restored:
            lines.append(
                f"Inputs set aside, as they are gone or unusable: {self.set_aside}. Brought back: {self.restored}."
            )
        lines += self.omissions
        if self.mute:
            lines.append(f"Rows without sound: {self.mute}. With them, the dataset trains video only.")
        if self.buckets:
            lines.append(f"Files skipped: {len(self.skipped)}. {self.output / REPORT} says what became of each file.")
        return "\n".join(lines)
