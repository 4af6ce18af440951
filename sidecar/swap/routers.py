"""Reads and checks the config's `groups`, `matrix` and `routing`, and what entries declare for the capacity router."""

import re
from collections.abc import Collection, Mapping

from sidecar.swap.capacity import CapacityRouting
from sidecar.swap.documents import is_unresolved
from sidecar.swap.matrix import ORPHANS, MatrixRouting, compile_sets
from sidecar.swap.nodes import ConfigError, Node, Scalar, Table, child, children, located, quoted, scalars_in, text_of
from sidecar.swap.routing import Group, GroupRouting, Routing, UnknownRouting
from sidecar.swap.schema import check, number_at, switch_at

UNKNOWN = "is not known to the sidecar; it is left as written"
_ASSUMED = "the sidecar assumes that any models may overlap, and reserves nothing for them"


def read_routing(
    top: Table, models: Mapping[str, list[str]], entries: Mapping[str, Table], warnings: list[str]
) -> Routing:
    """`top` and `entries` have had their macros expanded and their types checked. `models` gives each ID's aliases."""
    owners = {alias: model for model, aliases in models.items() for alias in aliases}
    owners |= {model: model for model in models}
    _check_scheduler(child(top, "routing", "scheduler"), owners, warnings)
    name, settings = _chosen_router(top, warnings)
    routing: Routing
    if name != "capacity":
        _warn_of_amounts(entries, warnings)
    if name == "group":
        routing = GroupRouting(_read_groups(settings, models, warnings), models)
    elif settings and (cause := _why_unreadable(name, settings, entries)):
        warnings.append(located(settings.place, f"{cause}; {_ASSUMED}"))
        routing = UnknownRouting(models)
    elif settings and name == "matrix":
        routing = _read_matrix(settings, models)
    else:
        routing = _read_capacity(settings or top, models, entries)
    preload = map(text_of, scalars_in(child(top, "hooks", "on_startup", "preload")))
    routing.preloaded = frozenset(owners[each] for each in preload if each in owners)
    return routing


def _check_scheduler(scheduler: Node | None, names: Collection[str], warnings: list[str]) -> None:
    use = child(scheduler, "use")
    if use and not is_unresolved(use) and text_of(use) not in ("", "fifo"):
        warnings.append(located(use.place, f"the scheduler {quoted(text_of(use))} {UNKNOWN}"))
    for name, priority in children(child(scheduler, "settings", "fifo", "priority")).items():
        if name not in names:
            raise ConfigError(priority.place, f"a priority is set for the unknown model {quoted(name)}")


def _chosen_router(top: Table, warnings: list[str]) -> tuple[str, Node | None]:
    """The router in use and its settings. Of an unknown one, the node that names it."""
    groups, matrix, router = child(top, "groups"), child(top, "matrix"), child(top, "routing", "router")
    use, settings = child(router, "use"), child(router, "settings")
    if matrix and children(groups):
        raise ConfigError(matrix.place, "a config cannot use both 'groups' and 'matrix'")
    if matrix or children(groups):
        if router and (text_of(use) or child(settings, "matrix") or children(child(settings, "groups"))):
            raise ConfigError(router.place, "'routing.router' cannot be used beside a top-level 'groups' or 'matrix'")
        return ("matrix", matrix) if matrix else ("group", groups)
    if groups and router:
        warnings.append(located(groups.place, "llama-swap v276 refuses an empty 'groups' beside 'routing.router'"))
    if use is None or (name := text_of(use)) in ("", "group"):
        return "group", child(settings, "groups")
    if name not in ("matrix", "capacity"):
        return name, use
    if not child(settings, name):
        raise ConfigError(use.place, f"'routing.router.use' is {name}, but 'routing.router.settings.{name}' is not set")
    return name, child(settings, name)


def _why_unreadable(name: str, settings: Node, entries: Mapping[str, Table]) -> str | None:
    nodes = [settings, *(node for key in children(settings).values() for node in (key, *children(key).values()))]
    if name == "capacity":
        nodes += [node for entry in entries.values() for node in _amounts(entry)]
    if any(map(is_unresolved, nodes)):
        return "the routing needs a variable that is not set"
    if name not in ("matrix", "capacity"):
        return f"the router {quoted(name)} is not known"
    sets = children(child(settings, "sets"))
    automatic = {each for node in sets.values() for each in re.findall(r"\+(auto:[\w.-]+)", text_of(node))}
    return next((f"the set {quoted(each)} is not known" for each in sorted(automatic - {ORPHANS, *sets})), None)


def _read_groups(node: Node | None, models: Mapping[str, list[str]], warnings: list[str]) -> list[Group]:
    groups, listed_in = [], dict[str, str]()
    for name, written in children(node).items():
        group = Group(
            members=[],
            swap=switch_at(written, "swap", True),
            exclusive=switch_at(written, "exclusive", True),
            persistent=switch_at(written, "persistent", False),
        )
        for item in scalars_in(child(written, "members")):
            member = text_of(item)
            if member in listed_in:
                cause = f"listed twice, in the groups {quoted(listed_in[member])} and {quoted(name)}"
                raise ConfigError(item.place, cause, member)
            listed_in[member] = name
            if member in models:
                group.members.append(member)
            elif not is_unresolved(item):
                cause = f"group {quoted(name)} lists {quoted(member)}, which is no model ID; llama-swap will not start"
                warnings.append(located(item.place, cause))
        groups.append(group)
    return groups


def _read_matrix(matrix: Node, models: Mapping[str, list[str]]) -> Routing:
    if not (sets := children(child(matrix, "sets"))):
        raise ConfigError(matrix.place, "the matrix needs at least one entry under 'sets'")
    model_of = {model: model for model in models}
    for name, target in children(child(matrix, "vars")).items():
        if not re.fullmatch(r"[A-Za-z0-9.-]{1,32}", name):
            raise ConfigError(
                target.place, f"matrix var {quoted(name)} needs a name of 1 to 32 letters, digits, . and -"
            )
        if text_of(target) not in models:
            raise ConfigError(
                target.place, f"matrix var {quoted(name)} names the unknown model {quoted(text_of(target))}"
            )
        model_of[name] = text_of(target)
    costs, written = {}, child(matrix, "evict_costs")
    for name, cost in children(written).items():
        if name not in model_of:
            raise ConfigError(cost.place, f"'evict_costs' names {quoted(name)}, which is no var or model ID")
        costs[model_of[name]] = number_at(written, name, 1, least=1)
    return MatrixRouting(*compile_sets(sets, model_of), costs, models)


def _read_capacity(settings: Node, models: Collection[str], entries: Mapping[str, Table]) -> Routing:
    if not (written := children(child(settings, "pools"))):
        raise ConfigError(settings.place, "the capacity router needs at least one entry under 'pools'")
    pools = {name: _amount(size, f"the pool {quoted(name)}", 1) for name, size in written.items()}
    amounts: dict[str, dict[str, int]] = {model: {} for model in models}
    costs = {}
    for model, entry in entries.items():
        if declared := child(entry, "capacities"):
            check(declared, {}, "capacities", model)
        for pool, node in children(declared).items():
            if pool not in pools:
                raise ConfigError(node.place, f"'capacities' names {quoted(pool)}, which is no pool", model)
            amounts[model][pool] = _amount(node, f"its capacity of {quoted(pool)}", 0, model)
            if amounts[model][pool] > pools[pool]:
                raise ConfigError(node.place, f"it needs more of {quoted(pool)} than that pool holds", model)
        if cost := child(entry, "evict_cost"):
            costs[model] = _amount(cost, "'evict_cost'", 0, model)
    return CapacityRouting(pools, amounts, costs)


def _amounts(entry: Table) -> list[Node]:
    return [*children(child(entry, "capacities")).values(), *filter(None, [child(entry, "evict_cost")])]


def _amount(node: Node, what: str, least: int, model: str | None = None) -> int:
    value = (node.value or 0) if isinstance(node, Scalar) else None
    if not isinstance(value, int | float) or isinstance(value, bool) or value % 1 or value < least:
        raise ConfigError(node.place, f"{what} must be a whole number, {least} or more", model)
    return int(value)


def _warn_of_amounts(entries: Mapping[str, Table], warnings: list[str]) -> None:
    """Releases before v267 ignore these keys; later ones check them under any router."""
    for model, entry in entries.items():
        for node in _amounts(entry):
            try:
                if not is_unresolved(node):
                    _amount(node, "from llama-swap v267, a capacity or cost", 0, model)
            except ConfigError as error:
                warnings.append(str(error))
