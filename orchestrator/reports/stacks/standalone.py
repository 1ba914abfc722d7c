"""Gives exported code its imports, and the source of our own functions that it calls.

So an export runs the very code that the trial ran, and still needs nothing of ours installed.
"""

import ast
import symtable
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

_ROOT = Path(__file__).parents[3]
_AVAILABLE = f"{__package__}.templates.available"  # what the templates may use


def standalone(code: str) -> str:
    imports: dict[str, set[str]] = defaultdict(set)
    definitions: list[str] = []

    def provide(name: str, module: str) -> None:
        statement, source = _top_level(module).get(name, (None, ""))
        if isinstance(statement, ast.ImportFrom) and statement.level:
            relative = "." * statement.level + (statement.module or "")
            provide(name, resolve_name(relative, module.rpartition(".")[0]))
        elif isinstance(statement, ast.ImportFrom):
            imports[f"from {statement.module} import "].add(source)
        elif isinstance(statement, ast.Import):
            imports[f"import {source}"] = set()
        elif statement and source not in definitions:
            for used in _undefined_in(source):
                provide(used, module)
            definitions.append(source)

    for name in _undefined_in(code):
        provide(name, _AVAILABLE)
    lines = sorted((start + ", ".join(sorted(names)) for start, names in imports.items()), key=_import_order)
    return "\n\n\n".join(["\n".join(lines), *definitions, code.strip()])


def _import_order(line: str) -> tuple[bool, bool, str]:
    keyword, module, *_ = line.split()
    return module.partition(".")[0] not in sys.stdlib_module_names, keyword == "from", module


def _undefined_in(source: str) -> list[str]:
    def globals_in(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global())
        for inner in table.get_children():
            yield from globals_in(inner)

    top = symtable.symtable(source, "export", "exec")
    defined = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned()}
    return sorted(set(globals_in(top)) - defined)


@cache
def _top_level(module: str) -> dict[str, tuple[ast.stmt, str]]:
    """Each name of one of our modules, with its statement and source. Importing it would import torch."""
    path = _ROOT.joinpath(*module.split(".")).with_suffix(".txt" if module == _AVAILABLE else ".py")
    lines = path.read_text(encoding="utf-8").splitlines()
    found: dict[str, tuple[ast.stmt, str]] = {}
    for statement in ast.parse("\n".join(lines)).body:
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        source = "\n".join(lines[first - 1 : statement.end_lineno])
        if isinstance(statement, ast.Import | ast.ImportFrom):
            found |= {each.asname or each.name: (statement, ast.unparse(each)) for each in statement.names}
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            found[statement.name] = statement, source
        elif isinstance(statement, ast.Assign):
            found[ast.unparse(statement.targets[0])] = statement, source
    return found
