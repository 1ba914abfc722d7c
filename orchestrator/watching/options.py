"""What a user asks of a watched run."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import InputError, suggestion
from ..workers.schema.vocabulary import Mistake, OnFault


@dataclass
class Options:
    on_fault: str = OnFault.CONTINUE
    wandb: bool = False
    accept: Sequence[str] = ()  # kinds of finding that are meant

    def __post_init__(self) -> None:
        if self.on_fault not in list(OnFault):
            hint = suggestion(str(self.on_fault), OnFault)
            raise InputError(f'on_fault: "{self.on_fault}" is not known. {hint}')
        kinds = [self.accept] if isinstance(self.accept, str) else self.accept
        self.accept = [str(kind).strip().lower() for kind in kinds]
        for kind in self.accept:
            if kind not in list(Mistake):
                raise InputError(f'accept: "{kind}" is no kind of finding. {suggestion(kind, Mistake)}')
