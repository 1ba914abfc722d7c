"""How publishing ended, and what to tell the user."""

from dataclasses import dataclass
from pathlib import Path

from ..definitions import Tracking
from ..redaction import hidden
from ..reports.wording import command_line, counted, override


@dataclass(frozen=True)
class Publication:
    runs: int = 0  # trials whose run is complete
    workspace: str = ""  # its address
    problem: str = ""
    retry_after: float | None = None  # seconds, where the problem is one that passes

    def lines(self, folder: Path, tracking: Tracking) -> list[str]:
        place = {key: value for key, value in vars(tracking).items() if value != getattr(Tracking(), key)}

        def command(mode: str) -> str:
            overrides = [override(f"wandb.{key}", value) for key, value in (place | {"mode": mode}).items()]
            return command_line(["orchestrate", "publish", str(folder), *overrides])

        if self.problem:
            return [
                f"W&B: not everything was published. {hidden(self.problem)}",
                f"No result is lost. To try again: {command(tracking.mode)}",
            ]
        runs = f"{counted(self.runs, 'run')} and a summary"
        if tracking.mode == "offline":
            return [f"W&B: {runs} are in {folder / 'wandb'}", f"To send them: {command('online')}"]
        return [f"W&B: {runs} are at {hidden(self.workspace)}"]
