"""`rankwatch explain`: what a cause or finding means, and what to do about it."""

from __future__ import annotations

import argparse
import shutil

from rankwatch.report.explain import explain, manual_page, overview


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rankwatch explain", description="Say what a cause or finding means, and what to do.", allow_abbrev=False
    )
    what = parser.add_mutually_exclusive_group()
    what.add_argument("name", nargs="?", metavar="CAUSE", help="as a report names it; leave it out for the list")
    what.add_argument("--markdown", action="store_true", help="print every entry, as a Markdown page")
    options = parser.parse_args(argv)
    width = max(60, min(100, shutil.get_terminal_size().columns))
    if options.markdown:
        print(manual_page())
    else:
        print(overview(width) if options.name is None else explain(options.name, width))
    return 0
