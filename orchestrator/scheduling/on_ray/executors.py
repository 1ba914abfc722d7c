"""The executors that use Ray. They import it only once it is needed, as that takes a second."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ...config.identity import input_paths, with_digests
from ...definitions import Machine, Sweep
from .. import bundle
from ..executor import Executor, Follow
from ..here import Here
from ..scheduler import Nodes
from ..work import Outcome, Work
from . import connection
from .growth import Growth

if TYPE_CHECKING:
    from .cluster import Cluster


class PrivateRay(Executor):
    """A Ray of our own on this machine."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        self._here = self._cleanup.enter_context(Here(sweep))

    def survey(self) -> tuple[Machine, dict[str, str]]:
        return self._here.survey()

    def require_room(self, ranks: int) -> None:
        self._here.require_room(ranks)

    def inspect(self, works: list[Work], follow: Follow) -> list[tuple[Work, Outcome]]:
        self._here.server.revive()  # it imports torch while this thread starts Ray
        thread = ThreadPoolExecutor(1)
        looks = thread.submit(self._here.inspect, works, follow)
        thread.shutdown(wait=False)
        self.start()
        return looks.result()

    def _start_nodes(self) -> Nodes:
        here = self._here
        self._cleanup.enter_context(connection.private_ray(here.server.folder, here.hardware.cards))
        from .cluster import RayNodes

        return RayNodes(here.hardware.capacity, here.share_of)


class JoinedRay(Executor):
    """A cluster, whose nodes may share no file system with the driver."""

    def __init__(self, sweep: Sweep, address: str, archive: bytes | None = None) -> None:
        """`archive` holds the user's files, where this driver is not on the user's machine."""
        super().__init__(sweep)
        self._address = address
        # Packed before joining, which has every node unpack a job's working directory. Where nodes share
        # Ray's temporary folder, each first removes the copy that this driver runs in.
        self._archive = archive or bundle.pack(sweep)
        self._is_the_users_machine = archive is None

    def survey(self) -> tuple[Machine, dict[str, str]]:
        return self._surveyed

    def require_room(self, ranks: int) -> None:
        self._cluster.require_room(ranks)

    def _start_nodes(self) -> Nodes:
        return self._cluster

    @cached_property
    def _growth(self) -> Growth:
        self._cleanup.enter_context(connection.joined_ray(self._address))
        from .cluster import look_for_autoscaler

        return look_for_autoscaler()

    @cached_property
    def _surveyed(self) -> tuple[Machine, dict[str, str]]:
        directory = Path.cwd()
        sweep, growth = self._sweep, self._growth
        from .cluster import survey

        manifest = bundle.manifest_of(self._archive)
        paths = {path for trial in sweep.trials for path in input_paths(trial.spec).values()}
        accelerator = sweep.resources.accelerator or sweep.machine.accelerator or None
        resources = replace(sweep.resources, accelerator=accelerator)
        device = sweep.trials[0].spec.device
        machine, facts = survey(device, resources, sorted(paths - {*manifest.paths}), growth)
        os.chdir(directory)  # every node has unpacked it by now, so this is the copy that stays
        if facts.transformers_version in ("", manifest.transformers_version):
            return machine, facts.digests
        # A recipe's digest holds the user's version, and a twin from there would be another model's.
        digests = with_digests(sweep).digests
        return machine, facts.digests | {
            recipe: f"{digests[recipe].partition('+')[0]}+{facts.transformers_version}"
            for recipe in {trial.spec.recipe for trial in sweep.trials}
        }

    @cached_property
    def _cluster(self) -> "Cluster":
        machine = self.survey()[0]
        from .cluster import Cluster

        if self._is_the_users_machine:
            logging.getLogger(__name__).info("%s", bundle.describe(self._archive, self._sweep.directory))
        cluster = Cluster(self._sweep, machine, self._archive, self._growth)
        self._cleanup.callback(cluster.stop)
        return cluster
