"""`harness report`: merge, compare, render."""

from pathlib import Path
from typing import Annotated

import typer

from harness.commands.options import option
from harness.model.errors import UsageError


def report(
    results: Annotated[
        list[Path], typer.Argument(metavar="RESULTS...", help="Results files, or the folders that hold them.")
    ],
    baseline: Annotated[
        Path | None,
        option("RESULTS", "An earlier results file to compare with.", "the last whole run that passed"),
    ] = None,
    out: Annotated[Path | None, option("DIR", "Where to write the reports.", "reports")] = None,
) -> None:
    """Merge results files, compare them with a baseline, and write the reports.

    Exits 1 if anything failed, or 2 if a shard is missing, repeated, partial or from other code, or if
    nothing was verified.
    """
    from harness.backends.known_issues import settle_stale
    from harness.report import results_file
    from harness.report.merging import merge
    from harness.report.overview import Overview
    from harness.report.saved_files import gather
    from harness.report.terminal import print_summary
    from harness.report.text import counted
    from harness.report.writing import write_reports
    from harness.suite.checkpoints import Checkpoints

    paths = [path for given in results for path in results_file.locate_all(given)]
    records = [results_file.read(path) for path in paths]
    earlier = results_file.read(baseline) if baseline else None
    out_dir = _output_folder(out, paths, baseline)
    lost = sum(gather(record.results, path.parent, out_dir) for path, record in zip(paths, records))
    merged = merge(list(zip(map(str, paths), records)))
    settle_stale(merged.results)
    options = merged.environment.get("options")
    if earlier is None and len(paths) == 1 and isinstance(options, dict):
        earlier = Checkpoints(paths[0].parent, options, merged.shard).best()
    overview = Overview(merged, earlier)
    write_reports(overview, out_dir)
    print_summary(overview)
    if lost:
        typer.echo(f"{counted(lost, 'saved failure')} not found: keep failures/ beside each results file")
    typer.echo(f"Reports are in {out_dir}")
    raise typer.Exit(overview.exit_code)


def _output_folder(out: Path | None, inputs: list[Path], baseline: Path | None) -> Path:
    """A lone input may be rendered again in place; no other file that was read is overwritten."""
    from harness.report.results_file import NAME, locate

    precious = [*(inputs if len(inputs) > 1 else []), *([locate(baseline)] if baseline else [])]
    for folder in [out] if out else [Path("reports"), Path("reports/merged")]:
        if not any((folder / NAME).resolve() == path.resolve() for path in precious):
            return folder
    raise UsageError(f"the new reports would overwrite {folder / NAME}, an input; choose another --out")
