"""Writes blocks as GitHub's Markdown."""

import html
import re
from collections.abc import Iterable

from profiler.units import printable
from profiler.views.blocks import Alert, Block, Code, Heading, Line, Table, Verdict

# An underscore between two letters or digits is plain text already.
_SPECIAL = re.compile(r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|:(?=//)")


def to_markdown(blocks: Iterable[Block]) -> str:
    """Returns the blocks as one document, with all their text escaped."""
    return "\n\n".join(map(_block, blocks)) + "\n"


def _block(block: Block) -> str:
    match block:
        case Heading(text, detail):
            return f"## {_escape(text)}" + (f"\n\n{_escape(detail)}" if detail else "")
        case Line(text):
            return _escape(text)
        case Alert(code, message, advice):
            return f"- **{_escape(code)}**: {_escape(message)} {_escape(advice)}"
        case Verdict(lines, command):
            items = [f"- **{_escape(label)}**: {_escape(text)}" for label, text in lines]
            return "\n".join(items) + (f"\n\n{_block(Code(command, 'Next'))}" if command else "")
        case Code(text, caption):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return f"### {_escape(caption)}\n\n{fence}\n{printable(text)}\n{fence}"
        case Table(columns, caption):
            columns = [column for column in columns if column.kind != "bar"]
            rows = [
                [_escape(column.title) for column in columns],
                ["---:" if column.kind == "number" else "---" for column in columns],
                *zip(*(map(_escape, column.cells) for column in columns), strict=True),
            ]
            title = f"### {_escape(caption)}\n\n" if caption else ""
            return title + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escape(text: str) -> str:
    text = _SPECIAL.sub(r"\\\g<0>", html.escape(printable(text), quote=False))
    return text.replace("\n", " · ")
