"""`rankwatch report`: explain a past run, or the logs of any job."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from rankwatch.errors import RankwatchError
from rankwatch.model import Report


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rankwatch report",
        description="Say why a job failed, which rank was at fault, and what to do.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="the logs of one job (files, .gz, folders, - for standard input) or a run folder; default: the newest run",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write the report as one HTML page")
    parser.add_argument(
        "--config", metavar="FILE", help="settings, for your own signatures (default: ./rankwatch.yaml)"
    )
    options = parser.parse_intermixed_args(argv)

    report, run_dir = _load(options.paths, options.config)
    if options.html:
        _write_page(report, options.html, run_dir, options.paths)
    if options.json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        from rankwatch.report.terminal import render_report

        print(render_report(report).rstrip("\n"))
    return 0


def _load(paths: list[str], config: str | None) -> tuple[Report, Path | None]:
    from rankwatch.report.run_folder import is_run_folder, load_report, newest_run

    runs = [Path(path) for path in paths if path != "-" and is_run_folder(Path(path))] if paths else [newest_run()]
    if runs and len(paths) > 1:
        raise RankwatchError(f"{runs[0]} is a run folder, which has its own report: give it alone")
    if runs:
        return load_report(runs[0]), runs[0]

    from rankwatch.diagnose.logs import parse_signatures, read_logs
    from rankwatch.settings import load_settings

    signatures = parse_signatures(load_settings(config).signatures, config or "rankwatch.yaml")
    return read_logs(paths, signatures), None


def _write_page(report: Report, page: Path, run_dir: Path | None, inputs: list[str]) -> None:
    from rankwatch.report.html import write_html
    from rankwatch.text import printable

    if any(page.resolve() == Path(path).resolve() for path in inputs):
        raise RankwatchError(f"--html {page} would overwrite the log")
    write_html(report, page, run_dir)
    print(f"rankwatch: wrote {printable(str(page))}", file=sys.stderr)
