"""What a plan asks of the guard inside the engine, and what the guard's own log lines say that it found and did."""

from msgspec import Struct


class Rescue(Struct, frozen=True):
    """How to lower the value of a start that the engine refuses. Sizes are bytes for one rank."""

    room: int  # stays free
    least: int = 0  # the model cannot start in a smaller budget, so the refusal then stands


class GuardReport(Struct, kw_only=True, frozen=True):
    """The engine that the guard found itself in. It holds no secrets."""

    stamp: str  # of all but the value
    model: str
    weights: str = ""  # changes when they do
    version: str | None = None
    value: float | None = None  # before any cap
    flags: list[str] = []
    env: dict[str, str] = {}

    def as_setup(self) -> dict[str, str]:
        """The part that it adds to the set-up of a launch, so that one model's figures are not used for another."""
        words = [
            self.version or "",
            self.model,
            self.weights,
            *self.flags,
            *(f"{name}={text}" for name, text in self.env.items()),
        ]
        return {"reported": " ".join(words)}


class Lowering(Struct, frozen=True):
    before: float | None  # None if it was not set
    after: float

    @property
    def was(self) -> str:
        return "unset" if self.before is None else f"{self.before:g}"


class GuardSeen(Struct, kw_only=True):
    report: GuardReport | None = None
    several_engines: bool = False  # their reports differ, so none of them describes the launch
    capped: Lowering | None = None
    rescued: Lowering | None = None  # of the rank that went lowest
    declined: list[str] = []  # its reasons for not capping or rescuing, and its errors

    @property
    def value(self) -> float | None:
        """The value in force. After a rescue, the engine's own /metrics still shows the old one."""
        if lowering := self.rescued or self.capped:
            return lowering.after
        return self.report.value if self.report and not self.several_engines else None
