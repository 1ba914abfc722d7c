"""The class of an example, as a table gives it."""

from .files.columns import Column
from .files.contents import CLASSES
from .files.rows import Row

LABEL = Column(
    "label", ("label", "labels"), CLASSES, ("class", "category", "target", "sentiment", "fine_label", "score")
)


def label_in(row: Row) -> str:
    value = row.cells["label"]
    if isinstance(value, list):
        raise row.error(f"the label must be one class, not the list {value!r:.80}.")
    return str(value).lower() if isinstance(value, bool) else row.text("label")
