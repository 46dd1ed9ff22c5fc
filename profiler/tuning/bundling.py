"""Makes code stand alone, by appending the definitions that it needs from rewrites and runtime.

So the emitted file runs the very code that was measured.
"""

import ast
import re
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

_HERE = Path(__file__).parent
_RUNTIME = ("layer", "capture", "matching", "rewiring", "applying")  # each needs those before it
_DIVIDER = "# The rest is the same in every such file. It finds the layers and swaps them."


class _Library(NamedTuple):
    rewrites: dict[str, str]  # the text of each definition, by its name
    runtime: dict[str, str]
    imports: dict[str, tuple[str, str]]  # the module after `from`, if any, and what is imported


def bundled(code: str) -> str:
    library = _library()
    definitions = library.rewrites | library.runtime
    names, waiting = set[str](), [code]
    while waiting:
        nodes = ast.walk(ast.parse(waiting.pop()))
        used = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
        waiting += [definitions[name] for name in used - names if name in definitions]
        names |= used
    rewrites, runtime = (
        [text for name, text in each.items() if name in names] for each in library[:2]
    )
    imports = _import_lines([library.imports[name] for name in names & library.imports.keys()])
    return "\n\n\n".join([imports, code, *rewrites, _DIVIDER, *runtime]) + "\n"


def _import_lines(imports: list[tuple[str, str]]) -> str:
    items = defaultdict(list)
    for module, item in sorted(imports):
        items[module, "" if module else item].append(item)
    standard: list[str] = []
    others: list[str] = []
    for (module, _), names in items.items():
        lines = (
            standard if (module or names[0]).split(".")[0] in sys.stdlib_module_names else others
        )
        lines.append(f"from {module} " * bool(module) + f"import {', '.join(names)}")
    return "\n".join([*standard, "", *others])


@cache
def _library() -> _Library:
    library = _Library({}, {}, {})
    files = [(file, library.rewrites) for file in sorted(_HERE.glob("rewrites/*.py"))]
    files += [(_HERE / f"runtime/{name}.py", library.runtime) for name in _RUNTIME]
    for file, definitions in files:
        source = _without_annotations(file.read_text(encoding="utf-8"))
        lines, start = source.splitlines(), 0
        for node in ast.parse(source).body:
            text, start = "\n".join(lines[start : node.end_lineno]).strip(), node.end_lineno or 0
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    definitions[name] = text
                case ast.Assign(targets=[ast.Name(id=name)]):
                    definitions[name] = text
                case ast.Import(names=[alias]):
                    library.imports[alias.asname or alias.name] = "", ast.unparse(alias)
                case ast.ImportFrom(module=str(module)) if not module.startswith("profiler"):
                    library.imports.update({a.name: (module, a.name) for a in node.names})
    return library


def _without_annotations(source: str) -> str:
    """Those of functions. The file is shorter so, and a function may stand before its types."""
    lines: list[str | None] = [*re.sub(r" +# type: .*", "", source).splitlines()]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef) and node.returns:
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
            first, last = node.lineno - 1, node.returns.end_lineno or 0
            comment = "".join(str(lines[last - 1]).partition("  # ")[1:])
            head = f"{' ' * node.col_offset}def {node.name}({ast.unparse(node.args)}):{comment}"
            lines[first:last] = [head, *[None] * (last - first - 1)]
    return "\n".join(line for line in lines if line is not None)
