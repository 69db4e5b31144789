#!/usr/bin/env python3
"""Measures rankwire beside Open MPI, NIXL and the hardware's ceilings, and beside another build of itself.

Run it on a machine with a GPU, from a folder made by scripts/pack-gpu. Machines differ, so only
figures of one run may be compared. Each command and its output go to stderr.
"""

import argparse
import re
import signal
import statistics
import sys
from functools import partial as later
from pathlib import Path

from launches import WORK, forget_figures
from rows import Row, later_rows, released_rows


def rows(against: Path | None) -> list[Row]:
    """Every row. Another build adds rows in which it is the reference."""
    usual = released_rows() + later_rows()
    if against is None:
        return usual
    named = {row.name.split(" / ")[0]: row.measured for row in released_rows()}
    other = against.resolve()
    return usual + [Row(f"{name} / other build", it, later(it, build=other)) for name, it in named.items()]


def line(name: str, pairs: list[tuple[float, float]]) -> str:
    """The medians of the rounds' figures, their ratio, and the range of the rounds' own ratios."""
    measured, reference = map(statistics.median, zip(*pairs, strict=True))
    ratios = [mine / theirs for mine, theirs in pairs]
    spread = f"{min(ratios):.2f}–{max(ratios):.2f}"
    return f"| {name} | {measured:.4g} | {reference:.4g} | {measured / reference:.2f} | {spread} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression that picks rows")
    parser.add_argument("--rounds", type=int, default=3, help="how often everything is measured (3)")
    parser.add_argument(
        "--against", type=Path, metavar="FOLDER", help="also compare with the build packed there"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    WORK.mkdir(mode=0o700, exist_ok=True)
    chosen = [row for row in rows(arguments.against) if re.search(arguments.only, row.name)]
    pairs: dict[str, list[tuple[float, float]]] = {row.name: [] for row in chosen}
    errors: dict[str, Exception] = {}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cut_short = False
    try:
        for turn in range(arguments.rounds):
            forget_figures()
            for row in chosen:
                try:
                    # The two take turns to go first, so that neither always follows the other.
                    early = row.reference() if turn % 2 else None
                    pairs[row.name].append((row.measured(), row.reference() if early is None else early))
                except (LookupError, ValueError) as error:
                    errors[row.name] = error
    except KeyboardInterrupt:
        cut_short = True
    print("| Measure (latency in µs, else GB/s) | rankwire | Reference | Ratio | Range |")
    print("|---|--:|--:|--:|--:|")
    for row in chosen:
        if row.name in errors:
            print(f"| {row.name} | | | | not measured: {errors[row.name]!r}; see the log |")
        elif pairs[row.name]:
            print(line(row.name, pairs[row.name]))
    if cut_short:
        rounds = [len(figures) for name, figures in pairs.items() if name not in errors]
        print(f"\nInterrupted after {min(rounds, default=0)} whole round(s).")
    return int(cut_short or bool(errors))


if __name__ == "__main__":
    sys.exit(main())
