"""Routing by a matrix. Its sets are never multiplied out: a few lines can stand for 2^100 combinations."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, reduce
from itertools import accumulate
from operator import or_

from msgspec import Struct

from sidecar.swap import limits
from sidecar.swap.nodes import ConfigError, Node, quoted, text_of
from sidecar.swap.routing import Combination, Met, Routing, bits_of, models_in

ORPHANS = "auto:orphans"  # any one of the models that no set names

_TOKEN = re.compile(r"\+auto:[\w.-]+|\+?[\w.-]+|\S")
_NAME = re.compile(r"[\w.-]+")


class Term(Struct, frozen=True):
    """A model, or else all of its parts (`together`) or any one of them. Parts are indexes of earlier terms."""

    model: str | None = None
    together: bool = False
    parts: tuple[int, ...] = ()


def compile_sets(sets: Mapping[str, Node], model_of: Mapping[str, str]) -> tuple[list[Term], list[int]]:
    """All terms, and the index of each set in the order in which llama-swap breaks ties.

    `model_of` gives the model of each ID and var.
    """
    tokens: dict[str, list[str]] = {}
    count = 0
    for name in sorted(sets, key=_natural_order):  # llama-swap's loader sorts the keys on the way
        tokens[name] = _TOKEN.findall(text_of(sets[name]))
        if (count := count + len(tokens[name])) > limits.MATRIX_TERMS:
            raise _error(sets, name, f"takes the matrix past the limit of {limits.MATRIX_TERMS:,} names and operators")
    named = {model_of.get(token) for each in tokens.values() for token in each}
    compiler = _Compiler(sets, model_of, sorted(set(model_of.values()) - named))
    for name in _referenced_first(sets, tokens):
        compiler.add(name, tokens[name])
    return compiler.terms, [root for root in compiler.roots.values() if root is not None]


def _natural_order(name: str) -> list[tuple[bool, int, str]]:
    parts = re.findall(r"[0-9]{1,18}|.", name)
    return [(part.isalpha(), int(part) if part.isdecimal() else 0, part) for part in parts]


def _error(sets: Mapping[str, Node], name: str, cause: str) -> ConfigError:
    return ConfigError(sets[name].place, f"matrix set {quoted(name)} {cause}")


def _referenced_first(sets: Mapping[str, Node], tokens: Mapping[str, list[str]]) -> Iterator[str]:
    def references(name: str) -> Iterator[str]:
        return (token[1:] for token in tokens[name] if token[0] == "+" and token[1:] in sets)

    done: set[str] = set()
    for start in tokens:
        path = {} if start in done else {start: references(start)}
        while path:
            name = next(reversed(path))
            needed = next(path[name], None)
            if needed is None:
                done.add(path.popitem()[0])
                yield name
            elif needed in path:
                raise _error(sets, needed, "refers to itself, in a circle")
            elif needed not in done:
                path[needed] = references(needed)


class _Compiler:
    """An expression is None where it stands for no model, and then drops out of what holds it."""

    def __init__(self, sets: Mapping[str, Node], model_of: Mapping[str, str], orphans: list[str]) -> None:
        self.terms: list[Term] = []
        self.roots: dict[str, int | None] = {}
        self._sets, self._model_of, self._orphans = sets, model_of, orphans
        self._indexes: dict[Term, int] = {}
        self._name = ""
        self._ahead: list[str] = []  # the tokens that are left, last first

    def add(self, name: str, tokens: list[str]) -> None:
        self._name, self._ahead = name, tokens[::-1]
        root = self._joined("|", 0)
        if self._ahead:
            raise self._error(f"has {quoted(self._ahead[-1])} where & or | belongs; an ID with / or : needs a var")
        self.roots[name] = root

    def _error(self, cause: str) -> ConfigError:
        return _error(self._sets, self._name, cause)

    def _index(self, term: Term) -> int:
        if term not in self._indexes:
            self._indexes[term] = len(self.terms)
            self.terms.append(term)
        return self._indexes[term]

    def _take(self, token: str) -> bool:
        return self._ahead[-1:] == [token] and bool(self._ahead.pop())

    def _joined(self, operator: str, depth: int) -> int | None:
        parts: list[int | None] = []
        while not parts or self._take(operator):
            parts.append(self._joined("&", depth) if operator == "|" else self._operand(depth))
        return self._of_parts([part for part in parts if part is not None], together=operator == "&")

    def _of_parts(self, parts: list[int], *, together: bool) -> int | None:
        return self._index(Term(together=together, parts=tuple(parts))) if parts[1:] else next(iter(parts), None)

    @cached_property
    def _any_orphan(self) -> int | None:
        return self._of_parts([self._index(Term(model)) for model in self._orphans], together=False)

    def _operand(self, depth: int) -> int | None:
        if not self._ahead:
            raise self._error("ends where a name belongs")
        token = self._ahead.pop()
        if token == "(":
            if depth == limits.DEPTH:
                raise self._error(f"is nested too deeply: the limit is {limits.DEPTH} levels")
            inner = self._joined("|", depth + 1)
            if not self._take(")"):
                raise self._error("lacks a closing parenthesis")
            return inner
        if token == f"+{ORPHANS}" and ORPHANS not in self._sets:
            return self._any_orphan
        if token[0] == "+":
            if token[1:] not in self.roots:
                raise self._error(f"refers to the unknown set {quoted(token[1:])}")
            return self.roots[token[1:]]
        if not _NAME.fullmatch(token):
            raise self._error(f"has {quoted(token)} where a name belongs")
        if (model := self._model_of.get(token)) is None:
            raise self._error(f"names {quoted(token)}, which is no var or model ID (aliases do not count)")
        return self._index(Term(model))


# The search keeps this many candidate combinations for each term. It is exact unless more than six models are running.
_CANDIDATES = 40
_REPEATS = 2  # a product may hold the same combination more than once


class MatrixRouting(Routing):
    """Sets of models are bit masks. `terms` has each term after its parts, and `roots` are the sets among them."""

    def __init__(
        self, terms: Sequence[Term], roots: Sequence[int], costs: Mapping[str, int], models: Collection[str]
    ) -> None:
        self._terms, self._roots, self._costs, self._models = terms, roots, costs, list(models)
        self._bits = {model: 1 << index for index, model in enumerate(models)}
        self._mentions: list[int] = []
        for term in terms:
            mentions = (self._mentions[part] for part in term.parts)
            self._mentions.append(reduce(or_, mentions) if term.model is None else self._bits[term.model])

    @cached_property
    def _overlaps(self) -> dict[str, int]:
        """For each model in a set, all that an `&` above it puts beside it."""
        beside = [0] * len(self._terms)
        overlaps = {}
        for index, term in reversed(list(enumerate(self._terms))):
            if term.model is not None:
                overlaps[term.model] = beside[index]
            mentions = [self._mentions[part] if term.together else 0 for part in term.parts]
            before = accumulate(mentions, or_, initial=0)
            after = list(accumulate(reversed(mentions), or_, initial=0))[-2::-1]
            for part, earlier, later in zip(term.parts, before, after, strict=False):
                beside[part] |= beside[index] | earlier | later
        return overlaps

    def overlapping(self, model: str) -> set[str]:
        return set(models_in(self._overlaps.get(model, 0), self._models)) - {model}

    def evicted(self, requested: str, running: Collection[str]) -> set[str]:
        if requested in running:
            return set()
        beside = self.overlapping(requested)
        costs = {self._bits[model]: self._costs.get(model, 1) for model in running if model in beside}
        kept = self._best(self._bits[requested], costs) if costs else 0
        return {model for model in running if not kept & self._bits.get(model, 0)}

    def _best(self, required: int, by_bit: Mapping[int, int]) -> int:
        """Of the combinations that hold `required`, the one that weighs most; the first of equals."""
        relevant = reduce(or_, by_bit, required)

        @cache
        def rank(candidate: int) -> tuple[int, int]:
            return (candidate & required).bit_count(), sum(by_bit[bit] for bit in bits_of(candidate & ~required))

        def best_of(masks: Iterable[int]) -> list[int]:
            found = dict.fromkeys(masks)
            kept: set[int] = set()
            for candidate in sorted(found, key=rank, reverse=True) if len(found) > 1 else found:
                if len(kept) < _CANDIDATES and all(candidate & ~other for other in kept):
                    kept.add(candidate)
            return [candidate for candidate in found if candidate in kept]

        candidates: list[list[int]] = []
        for term, mentions in zip(self._terms, self._mentions, strict=True):
            if term.model is not None or not mentions & relevant:
                candidates.append([mentions & relevant])
            elif term.together:
                joined = [0]
                for part in term.parts:
                    joined = best_of(left | right for left in joined for right in candidates[part])
                candidates.append(joined)
            else:
                candidates.append(best_of(candidate for part in term.parts for candidate in candidates[part]))
        holding = (
            candidate for root in self._roots for candidate in candidates[root] if candidate & required == required
        )
        return max(holding, key=rank, default=required)

    def combinations(self, models: Sequence[str], met: Met, most: int) -> list[Combination] | None:
        relevant = sum(self._bits[model] for model in models)
        masks: list[set[int]] = []
        for term, mentions in zip(self._terms, self._mentions, strict=True):
            if term.model is not None or not mentions & relevant:
                found = {mentions & relevant}
            elif term.together:
                found = {0}
                for part in term.parts:
                    if len(found) * len(masks[part]) > most * _REPEATS:
                        return None
                    found = {left | right for left in found for right in masks[part]}
            else:
                found = set().union(*(masks[part] for part in term.parts))
            masks.append(found)
        whole = {mask for root in self._roots for mask in masks[root] if mask}
        if len(whole) > most:
            return None
        alone = bits_of(relevant & ~reduce(or_, whole, 0))
        return [models_in(mask, self._models) for mask in (*sorted(whole), *alone)]

    def heaviest(self, weights: Mapping[str, int]) -> dict[str, Combination]:
        """Each choice is made by itself, as if a model that is named twice in a combination weighed twice."""
        inside: list[tuple[int, int]] = []  # each term's best (weight, mask)
        for term in self._terms:
            if term.model is not None:
                inside.append((weights[term.model], self._bits[term.model]) if term.model in weights else (0, 0))
            else:
                parts = [inside[part] for part in term.parts]
                inside.append(reduce(_both, parts) if term.together else max(parts))
        around = dict.fromkeys(self._roots, (0, 0))  # the best that can run beside each term
        found = {model: frozenset([model]) for model in weights}
        for index, term in reversed(list(enumerate(self._terms))):
            if term.model is not None and term.model in weights:
                found[term.model] |= models_in(around[index][1], self._models)
            parts = [inside[part] if term.together else (0, 0) for part in term.parts]
            before = accumulate(parts, _both, initial=around[index])
            after = list(accumulate(reversed(parts), _both, initial=(0, 0)))[-2::-1]
            for part, beside in zip(term.parts, map(_both, before, after), strict=True):
                around[part] = max(beside, around.get(part, beside))
        return found


def _both(left: tuple[int, int], right: tuple[int, int]) -> tuple[int, int]:
    return left[0] + right[0], left[1] | right[1]
