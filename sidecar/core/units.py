"""Sizes: bytes everywhere, binary units for people."""

KIB = 2**10
MIB = 2**20
GIB = 2**30

_UNITS = {"kib": KIB, "mib": MIB, "gib": GIB, "kb": 10**3, "mb": 10**6, "gb": 10**9, "b": 1}


def size_text(size: float | None) -> str:
    """`1.50 GiB`, or `330 MiB` below one GiB."""
    if size is None:
        return "an unknown amount"
    return f"{size / GIB:.2f} GiB" if abs(size) >= GIB else f"{size / MIB:.0f} MiB"


def parse_size(text: str) -> int:
    """Bytes in `1.5GiB` or `512 MB`. A bare number is refused, since its unit would be a guess."""
    lowered = text.strip().lower()
    for unit, factor in _UNITS.items():
        number = lowered.removesuffix(unit).strip()
        if number != lowered and number.isascii() and number.replace(".", "", 1).isdigit() and len(number) < 20:
            return int(float(number) * factor)
    raise ValueError(f"{text!r} is not a size; write it like 1.5GiB or 512MiB")
