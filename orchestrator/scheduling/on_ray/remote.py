"""What runs inside Ray: one actor on each node keeps its fork server, and one task supervises each job.

A task, unlike an actor, holds its CPUs and GPUs for one trial, reuses a warm worker, and can be cancelled.
"""

import json
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import ray

from ...config.identity import digest_of, installed_version
from ...errors import InputError
from ...recipes import catalog
from ...store import write_atomically
from ...workers.schema import checkpoint_files
from ...workers.schema.messages import TrainRequest, decode, encode
from ...workers.schema.records import Measurements
from ...workers.schema.spec import Spec
from .. import bundle
from ..forking import ForkServer, recordings_beside, scratch_folder
from ..supervisor import Share, supervise
from ..work import News, Outcome

_HOST_PATIENCE = 60.0


@dataclass(frozen=True)
class NodeFacts:
    torch_version: str
    transformers_version: str
    digests: dict[str, str]  # of those paths asked about that exist
    lacking: list[str]  # packages that every trial needs


class Host:
    def __init__(self, reference: bytes) -> None:
        specs, archive, directory = ray.get(ray.cloudpickle.loads(reference))
        self._archive, self._directory = archive, directory
        folder = scratch_folder()
        self._unpacked = files = bundle.unpack(archive, folder / "files", directory)
        try:
            moved = list(map(files.moved_spec, specs))
            self._server = ForkServer.for_recipes(moved, files.root + directory, folder)
        except InputError:  # this node's Python cannot parse a recipe, as its jobs will report
            self._server = ForkServer.for_recipes([], directory, folder)

    def place(self) -> tuple[str, bundle.Unpacked]:
        self._server.revive()
        if not Path(self._unpacked.root).exists():
            self._unpacked = bundle.unpack(self._archive, self._server.folder / "files", self._directory)
        return self._server.address, self._unpacked

    def count_jobs(self) -> int:
        return len(list(self._server.folder.glob("*/log")))

    def checkpoints(self, share: Share) -> dict[int, int]:
        """The newest step that this node has of each rank."""
        work = replace(share.work, request=TrainRequest(_folder(share)))
        folders = [Path(work.folder or ""), *work.former_folders()]
        steps = {
            rank: [step for folder in folders for step in checkpoint_files.steps_in(folder, rank)]
            for rank in range(work.ranks)
        }
        return {rank: max(found) for rank, found in steps.items() if found}

    def recording(self, spec: Spec) -> bytes | None:
        """The run of that spec's script, if this node has it."""
        path = self._recording(spec)
        return path.read_bytes() if path.exists() else None

    def lacks_recording(self, spec: Spec) -> bool:
        return not self._recording(spec).exists()

    def take_recording(self, spec: Spec, content: bytes) -> None:
        write_atomically(self._recording(spec), content)

    def _recording(self, spec: Spec) -> Path:
        return recordings_beside(self._server.address) / self._unpacked.moved_spec(spec).recording

    def stop(self) -> None:
        self._server.stop()


def host_name(run: str, node_id: str) -> str:
    return f"orchestrate-{run}-{node_id}"


def describe_node(paths: list[str]) -> NodeFacts:
    digests = {path: digest_of(Path(path)) for path in paths if os.access(path, os.R_OK)}
    lacking = [name for name in ("torch", "numpy", "safetensors") if not installed_version(name)]
    return NodeFacts(installed_version("torch"), installed_version("transformers"), digests, lacking)


@dataclass(frozen=True)
class Seat:
    """What a placement group has reserved for one share."""

    node_id: str
    cards: list[str]
    free_address: str


def find_seat() -> Seat:
    with socket.socket() as probe:
        probe.bind((ray.util.get_node_ip_address(), 0))
        address = "{}:{}".format(*probe.getsockname())
    return Seat(ray.get_runtime_context().get_node_id(), _own_cards(), address)


def _own_cards() -> list[str]:
    """CUDA_VISIBLE_DEVICES itself may list the whole node, as under Slurm."""
    return [str(card) for card in ray.get_gpu_ids()]


def run_share(share: Share, run: str) -> Iterator[list[News] | Outcome]:
    """Without a server of the driver's, the share goes to this node's own, and to its copy of the files."""
    if share.work.ranks > 1:
        yield []  # says that it has its resources
    share = replace(share, cards=_own_cards())
    if share.rendezvous and "GLOO_SOCKET_IFNAME" not in os.environ:
        share = replace(share, environment=_interface())
    if share.server:
        yield from supervise(share)
        return
    server, files = _ask_host(run)
    work = share.work
    if catalog.is_script(work.spec.recipe):
        _fetch_recording(work.spec, run)
    request = decode(files.moved(encode(work.request)))
    if isinstance(request, TrainRequest):
        request = TrainRequest(_folder(share))
    work = replace(work, spec=files.moved_spec(work.spec), request=request)
    directory = files.root + share.directory
    for update in supervise(
        replace(share, work=work, server=server, directory=directory, import_paths=files.import_paths)
    ):
        if isinstance(update, Outcome):  # messages name the user's own paths
            reply = decode(json.loads(json.dumps(encode(update.reply)).replace(files.root, "")))
            saved_here = work.folder != share.work.folder and work.spec.train.save_weights
            if saved_here and isinstance(reply, Measurements):
                reply.warn(f"Its weights are on node {ray.util.get_node_ip_address()}, in {work.folder}.")
            yield replace(update, reply=reply, log=update.log.replace(files.root, ""))
        else:
            yield update


def _ask_host(run: str) -> tuple[str, bundle.Unpacked]:
    """The driver starts a new node's actor within seconds of seeing the node."""
    name, deadline = (
        host_name(run, ray.get_runtime_context().get_node_id()),
        time.monotonic() + _HOST_PATIENCE,
    )
    while True:
        try:
            host: Any = ray.get_actor(name)
            return cast(tuple[str, bundle.Unpacked], ray.get(host.place.remote()))
        except (ValueError, ray.exceptions.RayActorError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def _fetch_recording(spec: Spec, run: str) -> None:
    """From the node that ran the script. If that node is gone, this one's job runs it again."""
    own: Any = ray.get_actor(host_name(run, ray.get_runtime_context().get_node_id()))
    for node in ray.nodes():
        with suppress(ValueError, ray.exceptions.RayError):
            if not ray.get(own.lacks_recording.remote(spec)):
                return
            other: Any = ray.get_actor(host_name(run, node["NodeID"]))
            if node["Alive"] and (content := ray.get(other.recording.remote(spec))):
                ray.get(own.take_recording.remote(spec, content))


def _folder(share: Share) -> str | None:
    """`<sweep folder>/checkpoints/<trial>` where this node sees that folder; else a place on the node."""
    folder = share.work.folder
    if folder is None or share.resources.checkpoint_dir or Path(folder).parent.parent.is_dir():
        return folder
    return str(Path(tempfile.gettempdir(), f"orchestrate-checkpoints-{os.getuid()}", *Path(folder).parts[1:]))


def _interface() -> dict[str, str]:
    """gloo would go by the host's name, which need not lead to the address that other nodes reach."""
    import psutil  # Ray brings its own copy

    address = ray.util.get_node_ip_address()
    wanted = "127.0.0.1" if address.startswith("127.") else address
    names = [name for name, found in psutil.net_if_addrs().items() if any(a.address == wanted for a in found)]
    return {"GLOO_SOCKET_IFNAME": names[0]} if names else {}
