"""What the site adds to the pages: the reference, from the docstrings, and a page for each notebook."""

import importlib
import inspect
import json
import re
import textwrap
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
MARKER = re.compile(r"^<!-- reference: (\S+) as (\S+) -->$", re.MULTILINE)
DOCTEST = re.compile(r"^(```(?s:.*?)^```)|^>>> .*(?:\n.+)*", re.MULTILINE)


class _Source(str):
    """Text that stands in a signature as it is."""

    __repr__ = str.__str__


def signature(name, value):
    """The call, without annotations, and with functions and dtypes by name."""

    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and callable(default):
            default = _Source(getattr(default, "__name__", None) or repr(default))
        return parameter.replace(
            annotation=parameter.empty, default=_Source("...") if default is ... else default
        )

    if inspect.isclass(value) and issubclass(value, Exception):
        return f"class {name}({value.__base__.__name__})"
    if inspect.isclass(value) and value.__init__ is object.__init__:
        return f"{name}()"
    parameters = [plain(p) for p in inspect.signature(value).parameters.values() if p.name != "self"]
    return textwrap.fill(f"{name}{inspect.Signature(parameters)}", 90, subsequent_indent="    ")


def prose(value):
    return DOCTEST.sub(lambda example: example[1] or f"```pycon\n{example[0]}\n```", inspect.getdoc(value))


def members(cls):
    """The documented methods and properties that nnlib gives a class."""
    for name in dict.fromkeys(
        name for base in cls.__mro__ if "nnlib" in base.__module__ for name in vars(base)
    ):
        member = getattr(cls, name, None)
        is_public = name == "__call__" or not name.startswith("_")
        if is_public and (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__:
            yield name, member


def entry(name, value):
    lines = [signature(name, value)]
    if inspect.isclass(value) and inspect.isfunction(value.__call__):
        lines.append(signature("  .__call__", value.__call__))
    parts = [
        f"### `{name}` {{#{name}}}",
        "```{.python .signature}\n" + "\n".join(lines) + "\n```",
        prose(value),
    ]
    for own_name, member in members(value) if inspect.isclass(value) else ():
        call = own_name if isinstance(member, property) else " ".join(signature(own_name, member).split())
        parts.append(f"**`.{call}`**<br>\n{prose(member)}")
    return "\n\n".join(parts)


def reference(marker):
    package, prefix = importlib.import_module(marker[1]), marker[2]
    return "\n\n".join(entry(f"{prefix}.{name}", getattr(package, name)) for name in package.__all__)


def notebook_page(path):
    cells = [
        (cell["cell_type"], "".join(cell["source"])) for cell in json.loads(path.read_text("utf-8"))["cells"]
    ]
    parts = [f"```python\n{text}\n```" if kind == "code" else text for kind, text in cells]
    parts.append(f"[Download this notebook]({path.name}) to run it and see its outputs.")
    return "\n\n".join(parts).replace("](../docs/", "](../")


def on_files(files, config):
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        page = f"notebooks/{path.stem}.md"
        files.append(
            File.generated(config, page, content=notebook_page(path), inclusion=InclusionLevel.NOT_IN_NAV)
        )
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    markdown = re.sub(r"\]\(\.\./(notebooks/[\w-]+)\.ipynb\)", r"](\1.md)", markdown)
    return MARKER.sub(reference, markdown)
