"""The results for a terminal or a plain log, within 80 columns."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator

from ..judging.outlooks import horizon
from ..judging.recommendations import Recommendation
from ..judging.results import Result, Results, worst
from ..judging.verdicts import FAILURES
from ..workers.schema.modes import MODES
from ..workers.schema.vocabulary import Status, Verdict
from . import costs, wording
from .matrix import matrix_of

WIDTH = 80
_LONGEST_LABEL = 26
_MOST_LISTED = 12

Grid = dict[str, dict[str, list[Result]]]  # by row, then by precision mode; the list holds the seeds


def paragraph(text: str, first: str = "", rest: str | None = None) -> str:
    """Module names and paths stay whole, so that they can be copied."""
    rest = " " * len(first) if rest is None else rest
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, WIDTH, initial_indent=first, subsequent_indent=rest, **options)  # type: ignore[arg-type]


def as_table(results: Results) -> str:
    grid: Grid = {
        f"{recipe} {variant}".strip(): {mode: cell.results for mode, cell in row.items() if cell.results}
        for recipe, variants in matrix_of(results).rows.items()
        for variant, row in variants.items()
    }
    watched = any(trial.watched for trial in results.sweep.trials)
    emulated = results.sweep.machine.device == "cpu" and not watched
    parts = [
        _findings(results),
        _matrix("Verdict (steps)", grid, _verdict),
        _matrix("Peak memory", grid, _figure("peak_bytes", wording.size)),
    ]
    if not emulated:
        parts.append(_matrix("Step time", grid, _figure("step_seconds", wording.duration)))
    if results.sweep.gpu:
        parts += _predicted_costs(results, grid)
    parts += [
        _sensitivity(results),
        _problems(results),
        _outlooks(results),
        _unseen(results),
        _warnings(results),
    ]
    if not watched:
        parts.append(_recommended(results, emulated))
    parts += [_notes(results, emulated), next_command(results)]
    return "\n\n".join(filter(None, parts))


def _findings(results: Results) -> str:
    entries = [
        paragraph(f"{result.trial.recipe}: {finding.severity}, {wording.heading(finding)}", "  ", "    ")
        + f"\n{paragraph(finding.message, '    ')}\n{paragraph(f'Cure: {finding.cure}', '    ')}"
        for result, finding in results.findings
    ]
    return _listed("Findings, which fp32 shares", entries, "--format json")


def _predicted_costs(results: Results, grid: Grid) -> list[str]:
    """Also of trials that did not run."""

    def cell(metric: str, written: Callable[[float | None], str]) -> Callable[[list[Result]], str]:
        return lambda seeds: written(seeds[0].metrics[metric])

    hours = _matrix("Predicted GPU-hours", grid, cell("gpu_hours", costs.amount))
    unknown = {r.trial.forecast.reason: r for r in results.finished if r.trial.forecast and r.holds}
    entries = [f"{_whose([r])}\n{paragraph(reason, '    ')}" for reason, r in unknown.items() if reason]
    return [
        hours or _matrix("Predicted step time", grid, cell("gpu_step_seconds", wording.duration)),
        _listed("No predicted time, so ranked after those with one", entries, "`orchestrate plan`"),
    ]


def _verdict(seeds: list[Result]) -> str:
    shown = worst(seeds)
    same = sum(result.verdict == shown.verdict for result in seeds)
    if shown.verdict == Verdict.STABLE:
        mark = (" !" if shown.outlook else "") + (" ?" if shown.unseen else "")
        return f"stable ({min(result.measured.step_count for result in seeds)}){mark}"
    return f"{shown.verdict} {same}/{len(seeds)}" if len(seeds) > 1 else shown.verdict


def _figure(metric: str, written: Callable[[float | None], str]) -> Callable[[list[Result]], str]:
    def cell(seeds: list[Result]) -> str:
        whole = [result.metrics[metric] for result in seeds if result.measured.status == Status.FINISHED]
        return written(max(filter(None, whole), default=None))

    return cell


def _matrix(heading: str, grid: Grid, cell: Callable[[list[Result]], str]) -> str:
    modes = [mode for mode in MODES if any(mode in row for row in grid.values())]
    cells = {label: [cell(row[mode]) if mode in row else "" for mode in modes] for label, row in grid.items()}
    if not any(text not in ("", "-") for row in cells.values() for text in row):
        return ""
    label_width = max(
        len(label) for label in (heading, *grid) if len(label) <= _LONGEST_LABEL or label == heading
    )
    width = 2 + max(12, *(len(text) for row in cells.values() for text in row))
    per_line, blocks = (WIDTH - label_width) // width, []
    for start in range(0, len(modes), per_line):
        lines = []
        for label, row in ((heading, modes), *cells.items()):
            shown = "".join(f"  {text:<{width - 2}}" for text in row[start : start + per_line])
            if shown.strip() and len(label) > label_width:
                lines += [paragraph(label, rest="    "), " " * label_width + shown]
            elif shown.strip():
                lines.append(label.ljust(label_width) + shown)
        blocks.append("\n".join(line.rstrip() for line in lines))
    return "\n\n".join(blocks)


def _listed(heading: str, entries: list[str], more: str) -> str:
    if len(entries) > _MOST_LISTED:
        entries = [
            *entries[:_MOST_LISTED],
            f"  ... and {len(entries) - _MOST_LISTED:,} more; {more} has them all.",
        ]
    return "\n".join([heading, *entries]) if entries else ""


def _sensitivity(results: Results) -> str:
    found = {}
    for result in results.finished:
        if "lr_sensitivity" in result.metrics:
            label = " ".join(
                word for word in wording.title(result.trial).split(" ") if not word.startswith("train.lr=")
            )
            found[label] = paragraph(f"{label}: {result.metrics['lr_sensitivity']:.3g}", "  ", "    ")
    return _listed("LR sensitivity (lower is safer)", list(found.values()), "--format csv")


def _problems(results: Results) -> str:
    entries, skipped = [], defaultdict(list)
    for result in sorted(results.finished, key=lambda result: result.verdict != Verdict.ERROR):
        fault, text = result.judgement.fault, result.judgement.reason
        if result.verdict == Verdict.SKIPPED:
            skipped[text].append(result)
        elif result.verdict != Verdict.STABLE:
            text = f"{wording.place(fault)}. {text}" if fault and result.verdict in FAILURES else text
            entries.append(_entry(result, f": {result.verdict}", text))
    entries += [f"{_whose(same)}: skipped\n{paragraph(reason, '    ')}" for reason, same in skipped.items()]
    return _listed("Not stable", entries, "`orchestrate explain`")


def _outlooks(results: Results) -> str:
    entries = []
    for result in results.finished:
        if result.outlook:
            steps = horizon(result.trial.spec.train)
            text = f"Within {steps:,} steps: {wording.place(result.outlook)}. {result.outlook.message}"
            entries.append(_entry(result, "", text))
    return _listed("! Not expected to hold in the long run", entries, "`orchestrate explain`")


def _unseen(results: Results) -> str:
    skipped = defaultdict(list)
    for result in results.finished:
        for line in wording.skipped_checks(result.unseen):
            skipped[line].append(result)
    entries = [f"{_whose(same)}\n{paragraph(line, '    ')}" for line, same in skipped.items()]
    return _listed("? Checks that were skipped", entries, "--format json")


def _entry(result: Result, state: str, text: str) -> str:
    if result.fix and result.fix.verified:
        text += f" Verified fix: {wording.command_line(result.fix.overrides)}"
    heading = paragraph(f"{result.trial.id} {wording.title(result.trial)}{state}", "  ", "    ")
    return f"{heading}\n{paragraph(text, '    ')}"


def _whose(results: list[Result]) -> str:
    others = f" and {len(results) - 1:,} more" if len(results) > 1 else ""
    return paragraph(wording.title(results[0].trial) + others, "  ", "    ")


def _warnings(results: Results) -> str:
    warned = defaultdict(list)
    for result in results.finished:
        for warning in result.other_warnings:
            warned[warning].append(result)
    entries = [f"{_whose(same)}\n{paragraph(warning, '    ')}" for warning, same in warned.items()]
    return _listed("Warnings", entries, "report.html")


def _recommended(results: Results, emulated: bool) -> str:
    entries = [paragraph(_advice(each), "  ", "    ") for each in results.recommendations]
    measure = "peak memory" if emulated else "GPU time"
    if results.ranks_by_prediction:
        measure = "predicted GPU time"
    return _listed(f"Cheapest stable set-up, by {measure}", entries, "--format json")


def _advice(recommendation: Recommendation) -> str:
    best = recommendation.result
    if best is None:
        settings = [wording.override(key, value) for key, value in recommendation.settings.items()]
        variant = " ".join([recommendation.recipe, *settings])
        return f"{variant}: no set-up was stable by every check, and expected to stay so"
    first, final = best.metrics["first_loss"], best.metrics["final_loss"]
    text = f"{recommendation.recipe}: {wording.command_line(wording.overrides_of(best.trial))} "
    text += f"({wording.size(best.metrics['peak_bytes'])}, loss {first:.3g} to {final:.3g}"
    if cost := costs.summary(best.metrics):
        text += f"; {cost}"
    if recommendation.tied_with:
        rivals = wording.rivals(best.trial, [result.trial for result in recommendation.tied_with])
        text += f"; a tie with {', '.join(rivals)}"
    return f"{text})"


def _notes(results: Results, emulated: bool) -> str:
    def notes() -> Iterator[str]:
        if results.unfinished:
            yield f"{len(results.unfinished):,} of {len(results.sweep.trials):,} trials have not finished."
        if emulated:
            yield "GPU numerics and memory were emulated on a CPU."
        if results.sweep.gpu:
            yield f"GPU times are {costs.label(results.sweep.gpu)}."
        generated = [
            r.trial.recipe for r in results.finished if "generated" in (r.measured.data_source or "").lower()
        ]
        if generated:
            yield f"The data of {', '.join(dict.fromkeys(generated))} is partly or wholly generated."
        yield "A verdict holds for the steps run."

    return paragraph(" ".join(notes()))


def next_command(results: Results) -> str:
    folder = str(results.store.folder)
    failed = [result for result in results.finished if result.needs_fix]
    if results.unfinished:
        return f"Next: run the sweep again with {wording.command_line(['--out', folder])}"
    verb = "fix" if any(r.fix is None for r in failed) and Verdict.ERROR not in results.counts else "explain"
    report = results.store.folder / "report.html"
    page = f"Charts: {report}\n" if report.exists() else ""
    return f"{page}Next: {wording.command_line(['orchestrate', verb, folder])}"
