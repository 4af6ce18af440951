"""The result of one check."""

from typing import Literal

from msgspec import Struct

from sidecar.core.secrets import mask_text


class Check(Struct):
    """A note is for what is optional, deliberate or cannot be told. Every failure has a fix."""

    name: str  # stable, for programs; one check may give several results
    status: Literal["ok", "note", "failed"]
    text: str
    fix: str | None = None

    def __post_init__(self) -> None:
        self.text, self.fix = mask_text(self.text), self.fix and mask_text(self.fix)


def sentence(cause: object) -> str:
    return f"{str(cause).rstrip('.')}."
