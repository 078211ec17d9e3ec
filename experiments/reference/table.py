"""Prints the table in docs/schemes.md, from the results of a plan."""

import argparse
import csv
import statistics
import tomllib
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent
TASKS = {"lag": "Lag", "flip_flop": "Flip-flop", "copy": "Copy"}
TEXTS = {"text": "Text", "text_with_memory": "With memory"}


class Part:
    """One study's results, under its first protocol."""

    def __init__(self, settings: dict, rates: list[float], results: Path, name: str) -> None:
        self.trained_length = settings["eval"]["lengths"][0] + settings.get("model", {}).get("memory_length", 0)
        self.edge_rates = min(rates), max(rates)
        answers = _read(results / f"{name}_answers.csv")
        protocol = answers[0]["protocol"]
        self.answers = {row["variant"]: row for row in answers if row["protocol"] == protocol}
        self.scores = [
            row
            for row in _read(results / f"{name}.csv")
            if (row["split"], row["protocol"], row["length"]) == ("test", protocol, str(self.trained_length))
        ]

    def holds_to(self, variant: str) -> str:
        answer = self.answers[variant]
        if answer["learned"] == "0":
            return "never" + self._edge_mark(variant)
        seeds = "" if answer["learned"] == answer["seeds"] else f" ({answer['learned']}/{answer['seeds']})"
        return (answer["holds_to"] or "-") + seeds + self._edge_mark(variant)

    def bits_per_byte(self, variant: str) -> str:
        rows = [row for row in self.scores if (row["variant"], row["metric"]) == (variant, "bits_per_byte")]
        return f"{statistics.fmean(float(row['value']) for row in rows):.3f}"

    def gain(self, variant: str) -> str:
        answer = self.answers[variant]
        if not answer["gain"]:
            return ""
        figure = f"{float(answer['gain']):+z.3f}"
        return figure if answer["gains"] == "no" else f"**{figure}**"

    def _edge_mark(self, variant: str) -> str:
        rate = next(float(row["learning_rate"]) for row in self.scores if row["variant"] == variant)
        return " †" if rate in self.edge_rates else ""


def _read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _cells(variant: str, parts: dict[str, Part]) -> Iterator[str]:
    yield variant
    for name, part in parts.items():
        columns = [part.holds_to] if name in TASKS else [part.bits_per_byte, part.holds_to, part.gain]
        yield from (column(variant) if variant in part.answers else "" for column in columns)


def draw(plan: Path, results: Path) -> str:
    written = tomllib.loads(plan.read_text("utf-8"))
    parts, header = {}, ["Variant"]
    for name, title in (TASKS | TEXTS).items():
        own = written["parts"][name]
        rates = (written["shared"]["study"] | own.get("study", {}))["learning_rates"]
        parts[name] = Part(own, rates, results, name)
        header += [f"{title}, {parts[name].trained_length}", *["Extrapolates to", "Gain"] * (name in TEXTS)]

    planned = dict.fromkeys([*written["shared"]["study"]["variants"], *parts["text"].answers])
    variants = [each for each in planned if any(each in part.answers for part in parts.values())]
    rows = [header, ["---", *["--:"] * (len(header) - 1)], *(_cells(variant, parts) for variant in variants)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path, nargs="?", default=HERE / "two_cores.toml")
    parser.add_argument("results", type=Path, nargs="?", default=HERE / "results")
    print(draw(**vars(parser.parse_args())))
