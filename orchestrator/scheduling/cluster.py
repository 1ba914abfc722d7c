"""The nodes that Ray has now, those it could add, and our one actor on each."""

import time
import uuid
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..recipes.errors import InputError
from ..sweep import Machine, Resources
from . import remote
from .capacity import Capacity, Node, choose_device

_LOOK_EVERY = 1.0
_TIME_TO_GROW, _TIME_TO_RETURN = 600.0, 60.0
_MOST_NEW_NODES = 1000  # stands for an autoscaler's "no limit"


def live_nodes() -> dict[str, Node]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def possible_nodes() -> list[Node]:
    """The cluster at its largest, if an autoscaler says that it can grow."""
    try:
        groups = ray._private.state.state.get_cluster_config().node_group_configs
    except Exception:  # no autoscaler, or one that does not tell
        return []
    nodes: list[Node] = []
    for group in groups:
        count = _MOST_NEW_NODES if group.max_count < 0 else min(group.max_count, _MOST_NEW_NODES)
        nodes += [dict(group.resources)] * count
    return nodes if len(nodes) > len(live_nodes()) else []


def _on(node_id: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def survey(device: str, resources: Resources, paths: list[str]) -> tuple[Machine, dict[str, str]]:
    """What the trials will run on, and a digest of each of `paths`, which every node must have."""
    nodes = live_nodes()
    machine = Machine(*choose_device(device, resources, possible_nodes() or list(nodes.values())))
    capacity = Capacity(machine, resources, [])
    asked = [node_id for node_id, node in nodes.items() if capacity.slots_of(node)] or list(nodes)[:1]
    describe = ray.remote(remote.describe_node)
    facts = {}
    for node_id, answer in [(node_id, describe.options(**_on(node_id)).remote(paths)) for node_id in asked]:
        with suppress(
            ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError
        ):  # it has just gone
            facts[node_id] = ray.get(answer)
    names = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    for node_id, found in facts.items():
        if not found.torch_version:
            raise InputError(
                f"Node {names[node_id]} has no torch. Install it there, or submit with pip=[torch]."
            )
        for path in set(paths) - set(found.digests):
            raise InputError(
                f"{path}: no such file or folder on node {names[node_id]}, and none here small enough to ship."
            )
    versions = sorted({found.torch_version for found in facts.values()})
    if len(versions) != 1:
        raise InputError(f"The nodes must have one torch for trials to be compared, but have {versions}.")
    return Machine(machine.device, machine.accelerator, versions[0]), next(iter(facts.values())).digests


class Cluster:
    def __init__(
        self, machine: Machine, resources: Resources, host_arguments: tuple[Any, ...] | None
    ) -> None:
        """Without `host_arguments` this is a private Ray, whose tasks use the driver's own fork server."""
        self.run = uuid.uuid4().hex[:12]
        self._private = host_arguments is None
        self._host_arguments = [ray.put(argument) for argument in host_arguments or ()]
        self._hosts: dict[str, Any] = {}
        self._looked = -_LOOK_EVERY
        self._now = Capacity(machine, resources, [], self._private)
        possible = [] if self._private else possible_nodes()
        self.largest = Capacity(machine, resources, possible) if possible else None
        self.may_grow = not self._private and bool(self.largest or resources.wait)
        self.patience = (
            resources.wait if resources.wait is not None else _TIME_TO_GROW if possible else _TIME_TO_RETURN
        )

    def capacity(self) -> Capacity:
        if time.monotonic() - self._looked >= _LOOK_EVERY:
            self._looked, nodes = time.monotonic(), live_nodes()
            self._now = Capacity(self._now.machine, self._now.resources, list(nodes.values()), self._private)
            for node_id in () if self._private else nodes.keys() - self._hosts.keys():
                if self._now.slots_of(nodes[node_id]):
                    self._start_host(node_id)
        return self._now

    def _start_host(self, node_id: str) -> None:
        host = ray.remote(remote.Host).options(
            name=remote.host_name(self.run, node_id), max_restarts=-1, **_on(node_id)
        )
        self._hosts[node_id] = host.remote(*self._host_arguments)

    def require_room(self, ranks: int) -> None:
        capacity = self.largest or self.capacity()
        if capacity.ranks_per_node(ranks) is None and (self.largest or not self.may_grow):
            raise InputError(capacity.shortfall(ranks) + " That is with all it can add." * bool(self.largest))

    def stop(self) -> None:
        if self._hosts:
            ray.wait(
                [host.stop.remote() for host in self._hosts.values()], num_returns=len(self._hosts), timeout=5
            )
