"""Rewrite the tables of docs/performance.md, and its chart, from the results saved with `--save`.

python -m benchmarks.publish
"""

import re
from pathlib import Path

from benchmarks import chart, harness, targets, workloads

DOCS = Path(__file__).parent.parent / "docs"
_JUDGED = ["steps", "memory", "first_step", "overheads"]
_REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def publish(docs: Path) -> None:
    """Fill each `<!-- generated: NAME -->` region. Results with no region go in the one named `others`."""
    page = (docs / "performance.md").read_text("utf-8")
    saved = {path.stem: harness.load(path.stem) for path in sorted(harness.RESULTS.glob("*.json"))}
    regions = {
        name: "\n\n".join([*(table.markdown() for table in tables), origin])
        for name, (origin, tables) in saved.items()
    }
    placed = {match[2] for match in _REGION.finditer(page)}
    regions["others"] = "\n\n".join(text for name, text in regions.items() if name not in placed)
    main = [tables for name, (_, tables) in saved.items() if not name.startswith("steps_")]
    regions["targets"] = targets.markdown(table for tables in main for table in tables)
    regions["workloads"] = _workloads()
    if "steps" in saved and (svg := chart.draw(saved["steps"][1][0])):
        (docs / "speed.svg").write_text(svg, "utf-8")
        regions["chart"] = "![nnlib's training step relative to its peers](speed.svg)"

    def fill(match: re.Match[str]) -> str:
        return f"{match[1]}\n{regions.get(match[2]) or 'Not measured.'}\n\n{match[3]}"

    (docs / "performance.md").write_text(_REGION.sub(fill, page), "utf-8")


def _workloads() -> str:
    lines = [["workload", "model", *workloads.SIZES], ["---"] * 4]
    for name, (function, *_) in workloads.WORKLOADS.items():
        lines.append([name, function.__doc__, *(workloads.describe(name, size) for size in workloads.SIZES)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    publish(DOCS)
