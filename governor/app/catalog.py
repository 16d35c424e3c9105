"""An app's policies, and which of them govern a task on a queue."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from governor.admit.places import level_of
from governor.app.defaults import model_readers
from governor.app.settings import setting
from governor.app.signatures import signature_of
from governor.app.task import check_arguments, has_fleet_rate, is_builtin, own_policies
from governor.errors import ConfigurationError, DemandError
from governor.model.demand import Demand
from governor.model.policy import Policy, unknown
from governor.model.policy_file import load_policies
from governor.model.rates import MAX_COUNT, brief
from governor.threads import SharedInstances

KNOWN = 512  # demands that one binding remembers
MAP_TASK_NAMES = ("celery.map", "celery.starmap")


class Binding:
    """Some policies, and the way from a call's arguments to its demand on them."""

    def __init__(self, policies: Sequence[Policy], task: Any = None, queue: str = "") -> None:
        self.policies = policies
        self.urgent = [bool(task) and policy.is_urgent(task.name, queue) for policy in policies if not policy.shadow]
        self.level = level_of(0, self.urgent)
        """For a task of the default priority."""
        self.allow = all(policy.on_outage == "allow" or policy.shadow for policy in policies)
        self.may_wait = all(policy.shadow or 0 not in (policy.max_waiting, policy.max_wait) for policy in policies)
        sources = [source for policy in policies for _, source in policy.sources()]
        self._fixed = None if sources else Demand.of(policies, {})
        self._signature = signature_of(task) if task and sources else None
        self._models = model_readers(task) if self._signature else {}
        self._names = sources if all(isinstance(one, str) and "." not in one for one in sources) else None
        self._known: dict[tuple[object, ...], Demand] = {}

    def demand(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Demand:
        if self._fixed:
            return self._fixed
        if self._signature is None:
            return self._demand_of(kwargs)
        try:
            bound = self._signature.bind_partial(*args, **kwargs)
        except TypeError:
            raise DemandError(f"policy {self.policies[0].name!r}: the arguments do not fit the task") from None
        bound.apply_defaults()
        for name, read in self._models.items():
            if name in bound.arguments:
                bound.arguments[name] = read(bound.arguments[name])
        # What `**kwargs` caught goes by its own name too.
        return self._demand_of({**kwargs, **bound.arguments})

    def _demand_of(self, arguments: Mapping[str, Any]) -> Demand:
        """Keys and costs repeat, so plain ones are worked out once."""
        values = tuple(map(arguments.get, self._names)) if self._names else (None,)  # type: ignore[arg-type]
        if not all(type(value) is int or (type(value) is str and len(value) < 200) for value in values):
            return Demand.of(self.policies, arguments)
        if (demand := self._known.get(values)) is None:
            if len(self._known) >= KNOWN:
                self._known.clear()
            demand = self._known[values] = Demand.of(self.policies, arguments)
        return demand


class Catalog:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._given: dict[str, Policy] = {}
        self._filed: list[Policy] | None = None
        self._all: dict[str, Policy] | None = None
        self._bindings: dict[tuple[str, str], Binding | None] = {}

    def add(self, policies: Iterable[Policy]) -> None:
        for policy in policies:
            if not isinstance(policy, Policy):
                raise ConfigurationError(f"policies must be Policy objects, not {brief(policy)}")
            _enter(self._given, policy)
        self._all, self._bindings = None, {}

    def give_rate(self, task: Any) -> None:
        """Puts a task that has no `rate_limit` under one that limits nothing, for an override to lower."""
        if not has_fleet_rate(task):
            task.rate_limit = MAX_COUNT
            self.add(())

    def policies(self, *, reload: bool = False) -> dict[str, Policy]:
        """Those given to `Governor`, those of the policy file, and those of tasks. Raises if any is at fault."""
        if self._all is None or reload:
            policies = dict(self._given)
            if self._filed is None:  # read once: a worker must not pick up an edit halfway through its life
                path = setting(self._app, "policy_file")
                self._filed = load_policies(path) if path else []
            for policy in self._filed:
                _enter(policies, policy)
            for task in list(self._app.tasks.values()):
                for own in own_policies(task):
                    if isinstance(own, Policy):
                        _enter(policies, own)
            self._all = policies
        return self._all

    def tasks(self) -> list[Any]:
        """The tasks that a policy may govern: all but the built-in tasks that have no explicit policy."""
        return [task for task in list(self._app.tasks.values()) if not is_builtin(task) or self.over(task)]

    def named(self, policy: Policy | str) -> Policy:
        policies = self._all or self._given
        if isinstance(policy, Policy):
            if (known := policies.get(policy.name, policy)) is not policy:
                _enter({policy.name: known}, policy)
            return policy
        if policy not in policies:
            policies = self.policies(reload=True)  # its task may have been imported since
        if policy not in policies:
            raise ConfigurationError(unknown("policy", policy, policies))
        return policies[policy]

    def over(self, task: Any, queue: str | None = None) -> list[Policy]:
        try:
            own = {self.named(policy).name for policy in own_policies(task)}
        except ConfigurationError as error:
            raise ConfigurationError(f"task {task.name!r}: {error}") from None
        policies = self.policies(reload=not own <= self.policies().keys())  # a task may be registered late
        if is_builtin(task):  # exempt from queue policies and from patterns, but not from a policy that names it
            explicit = [policy for name, policy in sorted(policies.items()) if name in own or task.name in policy.tasks]
            if explicit and task.name in MAP_TASK_NAMES:
                raise ConfigurationError(
                    f"policy {explicit[0].name!r} cannot govern {task.name!r}, whose items are admitted "
                    "individually; put the policy on the task that is mapped"
                )
            return explicit
        return [
            policy
            for name, policy in sorted(policies.items())
            if name in own or policy.covers_task(task.name) or (queue is not None and policy.covers_queue(queue))
        ]

    def validate(self) -> None:
        self.policies(reload=True)
        for task in self.tasks():
            if policies := self.over(task):
                check_arguments(task, policies)

    def is_free(self, task: str, queue: str) -> bool:
        """Whether it is already known that no policy governs the task on this queue."""
        return self._bindings.get((task, queue), True) is None

    def binding(self, task: Any, queue: str) -> Binding | None:
        bindings = self._bindings  # another thread may replace them
        if (task.name, queue) not in bindings:
            policies = self.over(task, queue)
            bindings[task.name, queue] = Binding(policies, task, queue) if policies else None
        return bindings[task.name, queue]


@SharedInstances
def catalog_of(app: Any) -> Catalog:
    return Catalog(app)


def _enter(policies: dict[str, Policy], policy: Policy) -> None:
    if policies.setdefault(policy.name, policy) != policy:
        raise ConfigurationError(f"two different policies are named {policy.name!r}")
