"""How large a config may be. Each limit is far above real use; docs/setup.md links here."""

from sidecar.core.units import MIB

FILE_BYTES = 8 * MIB  # all files together
DEPTH = 64  # of YAML, and of parentheses in a matrix set
VALUES = 250_000  # keys, values and list items, with each alias counted as what it stands for
TEXT = 16 * MIB  # characters in all values, after aliases and again after macros
VALUE_TEXT = MIB  # characters in one value, before and after macros
MACRO_WORK = 256 * MIB  # characters scanned while expanding macros
WORDS = 500_000  # in all commands
MATRIX_TERMS = 100_000  # names and operators in all sets
MODELS = 20_000
