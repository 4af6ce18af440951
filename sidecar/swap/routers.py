"""Reads and checks the config's `groups`, `matrix` and `routing`."""

import re
from collections.abc import Mapping

from sidecar.swap.documents import is_unresolved
from sidecar.swap.matrix import MatrixRouting, compile_sets
from sidecar.swap.nodes import ConfigError, Node, Table, child, children, located, quoted, scalars_in, text_of
from sidecar.swap.routing import Group, GroupRouting, Routing
from sidecar.swap.schema import number_at, switch_at


def read_routing(top: Table, models: Mapping[str, list[str]], warnings: list[str]) -> Routing:
    """`top` has had its macros expanded and its types checked. `models` gives the aliases of each ID."""
    _check_scheduler(child(top, "routing", "scheduler"), models)
    groups, matrix = _chosen_router(top)
    if matrix is None:
        return GroupRouting(_read_groups(groups, models, warnings), models)
    if any(
        map(is_unresolved, [matrix, *(node for key in children(matrix).values() for node in children(key).values())])
    ):
        warnings.append(located(matrix.place, "the matrix needs an unset variable; assuming that any models overlap"))
        return GroupRouting([Group(members=list(models), swap=False)], models)
    return _read_matrix(matrix, models)


def _check_scheduler(scheduler: Node | None, models: Mapping[str, list[str]]) -> None:
    use = child(scheduler, "use")
    if use and not is_unresolved(use) and text_of(use) not in ("", "fifo"):
        raise ConfigError(use.place, "'routing.scheduler.use' must be fifo")
    names = {name for model, aliases in models.items() for name in (model, *aliases)}
    for name, priority in children(child(scheduler, "settings", "fifo", "priority")).items():
        if name not in names:
            raise ConfigError(priority.place, f"a priority is set for the unknown model {quoted(name)}")


def _chosen_router(top: Table) -> tuple[Node | None, Node | None]:
    """The groups or the matrix that is in use."""
    groups, matrix, router = child(top, "groups"), child(top, "matrix"), child(top, "routing", "router")
    use, settings = child(router, "use"), child(router, "settings")
    if matrix and children(groups):
        raise ConfigError(matrix.place, "a config cannot use both 'groups' and 'matrix'")
    if matrix or children(groups):
        if router and (text_of(use) or child(settings, "matrix") or children(child(settings, "groups"))):
            raise ConfigError(router.place, "'routing.router' cannot be used beside a top-level 'groups' or 'matrix'")
        return groups, matrix
    if use is None or is_unresolved(use) or text_of(use) in ("", "group"):
        return child(settings, "groups"), None
    if text_of(use) != "matrix":
        raise ConfigError(use.place, "'routing.router.use' must be group or matrix")
    if not child(settings, "matrix"):
        raise ConfigError(use.place, "'routing.router.use' is matrix, but 'routing.router.settings.matrix' is not set")
    return None, child(settings, "matrix")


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
    return MatrixRouting(*compile_sets(sets, model_of.get), costs, models)
