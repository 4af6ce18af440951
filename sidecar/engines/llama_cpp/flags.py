"""The `llama-server` options that bear on memory, from its command, `LLAMA_ARG_*` and `config.ini`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from sidecar.core.demand import SizeUnknown
from sidecar.engines.base import WrittenFlag

_PREFIX = "LLAMA_ARG_"
# Each option by its long name: its variable after the prefix, if it has one, and its other spellings.
_VALUED = {
    "model": "MODEL -m",
    "model-url": "MODEL_URL -mu",
    "docker-repo": "DOCKER_REPO -dr",
    "hf-repo": "HF_REPO -hf -hfr",
    "hf-file": "HF_FILE -hff",
    "mmproj": "MMPROJ -mm",
    "host": "HOST",
    "port": "PORT",
    "ctx-size": "CTX_SIZE -c",
    "parallel": "N_PARALLEL -np",
    "batch-size": "BATCH -b",
    "ubatch-size": "UBATCH -ub",
    "flash-attn": "FLASH_ATTN -fa",
    "cache-type-k": "CACHE_TYPE_K -ctk",
    "cache-type-v": "CACHE_TYPE_V -ctv",
    "n-gpu-layers": "N_GPU_LAYERS -ngl --gpu-layers",
    "n-cpu-moe": "N_CPU_MOE -ncmoe",
    "override-tensor": "OVERRIDE_TENSOR -ot",
    "override-kv": "",
    "device": "DEVICE -dev",
    "split-mode": "SPLIT_MODE -sm",
    "tensor-split": "TENSOR_SPLIT -ts",
    "main-gpu": "MAIN_GPU -mg",
    "rpc": "RPC",
    "fit": "FIT -fit",
    "fit-target": "FIT_TARGET -fitt",
    "fit-ctx": "FIT_CTX -fitc",
    "sleep-idle-seconds": "",
    "spec-type": "SPEC_TYPE",
    "spec-draft-n-max": "SPEC_DRAFT_N_MAX",
    "model-draft": "SPEC_DRAFT_MODEL MODEL_DRAFT -md --spec-draft-model",
    "hf-repo-draft": "SPEC_DRAFT_HF_REPO -hfd -hfrd --spec-draft-hf",
    "cache-type-k-draft": "SPEC_DRAFT_CACHE_TYPE_K -ctkd --spec-draft-type-k",
    "cache-type-v-draft": "SPEC_DRAFT_CACHE_TYPE_V -ctvd --spec-draft-type-v",
    "n-gpu-layers-draft": "N_GPU_LAYERS_DRAFT -ngld --gpu-layers-draft --spec-draft-ngl",
    "n-cpu-moe-draft": "SPEC_DRAFT_N_CPU_MOE -ncmoed --spec-draft-n-cpu-moe --spec-draft-ncmoe",
    "override-tensor-draft": "-otd --spec-draft-override-tensor",
    "device-draft": "-devd --spec-draft-device",
}
_SWITCHES = {  # a spelling with `no-` turns its switch off, as does -nkvo
    "embeddings": "EMBEDDINGS --embedding",
    "reranking": "RERANKING --rerank",
    "swa-full": "SWA_FULL",
    "kv-unified": "KV_UNIFIED -kvu -no-kvu --no-kv-unified",
    "kv-offload": "KV_OFFLOAD -kvo -nkvo --no-kv-offload",
    "cpu-moe": "CPU_MOE -cmoe",
    "cpu-moe-draft": "SPEC_DRAFT_CPU_MOE -cmoed --spec-draft-cpu-moe",
    "mmproj-auto": "MMPROJ_AUTO --no-mmproj --no-mmproj-auto",
    "mmproj-offload": "MMPROJ_OFFLOAD --no-mmproj-offload",
}
SPELLINGS = {word: name for name, words in (_VALUED | _SWITCHES).items() for word in (f"--{name}", *words.split())}
# Common flags that have no bearing on GPU memory, besides those with one of the parts below in their name.
_HARMLESS = """
    --host --port -a --alias -t -tb -n -s --seed --temp --temperature --top-k --top-p --min-p --samplers --jinja
    --no-jinja --mlock --mmap --no-mmap --numa --metrics --props --slots --no-slots -cb --cont-batching -to --timeout
    --warmup --no-warmup --context-shift --no-context-shift --cache-reuse -cram --cache-ram -v --verbose --offline
"""
_HARMLESS_PARTS = {"threads", "log", "penalty", "template", "reasoning", "webui", "ui", "api", "ssl", "token", "dry"}
_CUMULATIVE = ("override-tensor", "override-tensor-draft", "override-kv", "spec-type")  # of others, the last counts
_NOT_FOR_THE_DRAFT = ("hf-file", "model-url", "docker-repo", "spec-type", "override-kv")
_ON, _OFF = ("on", "1", "true", "enabled"), ("off", "0", "false", "disabled")


class Flags:
    """Options by their long names. The getters raise SizeUnknown for a value that makes no sense."""

    def __init__(self, values: dict[str, str]) -> None:
        self._values = values

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def text(self, name: str, default: str = "") -> str:
        return self._values.get(name, default)

    def items(self, name: str) -> list[str]:
        return [item for item in self.text(name).split(",") if item]

    def number(self, name: str, default: int) -> int:
        return self.leading_number(name, self.text(name)) if name in self else default

    def is_on(self, name: str, default: bool = False) -> bool:
        return self.text(name) not in _OFF if default else self.text(name) in _ON

    def leading_number(self, name: str, text: str) -> int:
        """llama.cpp ignores what follows the digits, so `32k` is 32."""
        if (digits := re.match(r"\s*[-+]?[0-9]{1,11}", text)) and abs(int(digits[0])) < 2**31:
            return int(digits[0])
        raise self.invalid(name)

    def invalid(self, name: str) -> SizeUnknown:
        return SizeUnknown(f"--{name} cannot be {self.text(name)!r}")

    def of_the_draft(self) -> "Flags":
        """The draft model has its own files and placement, and shares the rest."""
        shared = (name for name in self._values if f"--{name}-draft" not in SPELLINGS or name == "device")
        own = {name.removesuffix("-draft"): value for name, value in self._values.items() if name.endswith("-draft")}
        return Flags({name: self._values[name] for name in shared if name not in _NOT_FOR_THE_DRAFT} | own)


def written_options(words: Sequence[str]) -> dict[str, str]:
    """Those of a command's own words."""
    return _merged(_in_words(words))


def flags_in(words: Sequence[str]) -> list[WrittenFlag]:
    """A flag that is not known to be a switch is taken to have the next word as its value, unless that is a flag."""
    starts = [at for at, word in enumerate(words) if re.match("--?[A-Za-z]", word)]
    found = []
    for at in starts:
        written, equals, _ = words[at].partition("=")
        flag = written.replace("_", "-")
        name = SPELLINGS.get(flag, flag)
        has_value = not equals and name not in _SWITCHES and at + 1 < len(words) and at + 1 not in starts
        is_harmless = flag in _HARMLESS.split() or not _HARMLESS_PARTS.isdisjoint(flag.split("-"))
        end = at + 1 + has_value
        found.append(WrittenFlag(name, written, at, end, flag in SPELLINGS, is_harmless, _caveat(name, words[at:end])))
    return found


def _caveat(name: str, words: Sequence[str]) -> str | None:
    """For what is usual with other engines."""
    if "=" in words[0]:
        return f"llama.cpp refuses `{words[0].partition('=')[0]}=VALUE`; write a space in place of the `=`."
    if name in ("ctx-size", "fit-ctx", "fit-target") and (cut := re.fullmatch("([0-9]+)[A-Za-z]+", words[-1])):
        return f"llama.cpp reads `{' '.join(words)}` as {cut[1]}, since it knows no units."
    return None


def read_flags(written: Mapping[str, str], env: Mapping[str, str], config_files: Sequence[str] = ()) -> Flags:
    """The command beats the variables, which beat the texts of `config.ini`."""
    return Flags(_merged(chain(*map(_in_config, config_files), _in_variables(env), written.items())))


def _merged(options: Iterable[tuple[str, str]]) -> dict[str, str]:
    values: dict[str, str] = {}
    for name, value in options:
        values[name] = f"{values[name]},{value}" if name in values and name in _CUMULATIVE else value
    return values


def _option(flag: str, value: str, *, is_wanted: bool = True) -> Iterator[tuple[str, str]]:
    if (name := SPELLINGS.get(flag)) in _SWITCHES:
        yield name, "on" if is_wanted != ("-no-" in flag or flag == "-nkvo") else "off"
    elif name:
        yield name, value


def _in_words(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    for at, word in enumerate(words):
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            yield from _option(flag.replace("_", "-"), value if equals else "".join(words[at + 1 : at + 2]))


def _in_variables(env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for variable, value in env.items():
        if not variable.startswith(_PREFIX):
            continue
        if name := SPELLINGS.get(variable.removeprefix(_PREFIX)):
            yield name, value
        elif (name := SPELLINGS.get(variable.removeprefix(f"{_PREFIX}NO_"))) in _SWITCHES:
            yield name, "off"


def _in_config(text: str) -> Iterator[tuple[str, str]]:
    """A key is a flag without its dashes, or a variable. Named sections are for the router."""
    applies = True
    for line in text.removeprefix("\ufeff").splitlines():
        key, equals, value = (part.strip() for part in line.partition("#")[0].partition(";")[0].partition("="))
        if key.startswith("["):
            applies = key in ("[*]", "[default]")
        elif applies and equals:
            yield from _in_variables({key: value})
            for flag in (f"-{key}", f"--{key}"):
                yield from _option(flag, value, is_wanted=value in _ON)
