"""Time sgdstudy beside its peers, and print the tables of docs/performance.md."""

import argparse
import platform
from importlib.metadata import version
from typing import Any

SECTIONS = ("convex", "shapes", "networks", "variants", "shared", "loop", "others", "search", "meters", "commands")


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (the default), and gpu")
    chosen = parser.parse_args().sections or SECTIONS
    if unknown := set(chosen) - {*SECTIONS, "gpu"}:
        parser.error(f"unknown section {unknown.pop()}")

    import torch
    from peers import cases

    from sgdstudy.training.trainers import quiet

    card = f", {torch.cuda.get_device_name()}" if "gpu" in chosen else ""
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "numba", "jax"))
    print(f"{torch.get_num_threads()} cores, {platform.machine()}{card}; {versions}")
    for name in chosen:
        section, columns = getattr(cases, name), []
        print(f"\n{section.__doc__}\n")
        with quiet():
            for row in section():
                if not columns:
                    columns = list(row)
                    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
                print(f"| {' | '.join(cell(row.get(column, '')) for column in columns)} |", flush=True)


if __name__ == "__main__":
    main()
