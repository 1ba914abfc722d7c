"""Owns a node's fork server, and the scratch folder that goes with it."""

import logging
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from ..config.sources import sources_of
from ..recipes import catalog
from ..workers.fork_server import PINNED_SOURCES, SERVE_NOW
from ..workers.schema.environment import LIBRARY_DEFAULTS
from ..workers.schema.spec import Spec

_log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parent.parent
_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    f"from {_PACKAGE.name}.workers.fork_server import main; main(sys.argv[2:])"
)
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # a thread pool would not survive the fork; each job sets its own size
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # nor would CUDA, were an import to ask for it
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTHONUNBUFFERED": "1",
}
# Each large tensor is fresh memory, and faulting it in by small pages is a quarter of a large model's step.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
SECRETS = ("WANDB_API_KEY",)
# Known to start neither threads nor CUDA when imported.
_SAFE_TO_PRELOAD = ("torch", "transformers", "numpy", "scipy", "safetensors", "einops", "PIL")
_LONGEST_TEMP_PATH = 16  # Ray puts sockets below it, and their paths end at 107 bytes


def _modules_for(specs: Iterable[Spec], directory: str) -> list[str]:
    """What the jobs would each import: first what a look at a recipe needs, then what training adds."""
    modules = [f"{_PACKAGE.name}.workers.jobs.dispatch"]
    later = ["torch._dynamo"]
    for recipe, backend, shard in dict.fromkeys((s.recipe, s.wrap.backend, s.wrap.shard) for s in specs):
        sources = sources_of(recipe, directory)
        if catalog.is_ours(recipe):
            modules.append(f"{_PACKAGE.name}.recipes.{recipe if recipe in catalog.BUILT_IN else 'hub'}")
        elif not sources.sets_environment:  # which a library may read as it is imported
            modules += sorted(
                name for name in sources.libraries if name.partition(".")[0] in _SAFE_TO_PRELOAD
            )
        if backend == "fairscale" or shard == "fsdp":
            name = "fairscale_backend" if backend == "fairscale" else "fully_sharded"
            later.append(f"{_PACKAGE.name}.workers.wrapping.{name}")
    return list(dict.fromkeys([*modules, SERVE_NOW, *later]))


def recordings_beside(server: str) -> Path:
    """Where the jobs of the server at that address keep the runs of scripts."""
    return Path(server).with_name("recordings")


def scratch_folder() -> Path:
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH or not os.access("/tmp", os.W_OK)
    return Path(tempfile.mkdtemp(prefix="orchestrate-", dir=None if short else "/tmp"))


class ForkServer:
    """Jobs can connect at once. They start when the server has imported enough."""

    def __init__(self, modules: list[str], folder: Path, texts: dict[str, bytes]) -> None:
        self.folder, self._texts = folder, texts
        self.address = str(self.folder / "socket")
        self.import_paths: dict[str, list[str]] = {}  # by recipe
        self._modules, self._stopped = modules, False
        inherited = {name: value for name, value in os.environ.items() if name not in SECRETS}
        self._environment = LIBRARY_DEFAULTS | _HUGE_PAGES | inherited | _ENVIRONMENT
        self._environment["PYTHONPATH"] = os.pathsep.join(
            str(Path(entry).absolute())
            for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
            if entry
        )
        self._process = self._start()

    @classmethod
    def for_recipes(cls, specs: list[Spec], directory: str, folder: Path) -> Self:
        """Its jobs import the user's modules as the driver first read them, whatever is edited later."""
        sources = {spec.recipe: sources_of(spec.recipe, directory) for spec in specs}
        texts = {
            str(file.resolve()): text for found in sources.values() for file, text in found.texts.items()
        }
        server = cls(_modules_for(specs, directory), folder, texts)
        server.import_paths = {
            recipe: sorted({str(root) for root in found.files.values()}) for recipe, found in sources.items()
        }
        return server

    def _start(self) -> subprocess.Popen[bytes]:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        Path(self.address).unlink(missing_ok=True)
        (self.folder / PINNED_SOURCES).write_bytes(pickle.dumps(self._texts))
        _log.debug("Starting a fork server in %s, which imports %s", self.folder, self._modules)
        with socket.socket(socket.AF_UNIX) as listener, (self.folder / "server.log").open("ab") as log:
            listener.bind(self.address)
            listener.listen(1024)
            arguments = [str(_PACKAGE.parent), str(listener.fileno()), str(self.folder), *self._modules]
            return subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                env=self._environment,
                start_new_session=True,  # Ctrl-C is the driver's to handle
            )

    def revive(self) -> None:
        if not self._stopped and self._process.poll() is not None:
            self._process = self._start()

    def stop(self) -> None:
        self._stopped = True
        self._process.terminate()
        try:
            self._process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
