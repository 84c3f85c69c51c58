"""Print the tables behind docs/reference/validation.md, and exit with 1 if a criterion fails."""

import argparse
import sys
from collections.abc import Sequence
from fnmatch import fnmatch

from joblib import Parallel, delayed

from validation.criteria import FULL_RUN_COUNT, find_failures
from validation.runner import SETTINGS, simulate
from validation.tables import format_tables

_QUICK_RUN_COUNT = 20


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m validation", description=__doc__)
    parser.add_argument("settings", nargs="*", help="names, or patterns such as 'near-1:*'")
    size_group = parser.add_mutually_exclusive_group()
    size_group.add_argument(
        "--runs", type=int, default=FULL_RUN_COUNT, help="simulations of a setting"
    )
    size_group.add_argument("--quick", action="store_true", help=f"--runs {_QUICK_RUN_COUNT}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="processes; the results are the same")
    options = parser.parse_args(arguments)
    run_count = _QUICK_RUN_COUNT if options.quick else options.runs
    if run_count < _QUICK_RUN_COUNT or options.jobs < 1 or options.seed < 0:
        parser.error(
            f"--runs must be {_QUICK_RUN_COUNT} or more, --jobs 1 or more and --seed 0 or more"
        )
    patterns = options.settings or ["*"]
    for pattern in patterns:
        if not any(fnmatch(setting.name, pattern) for setting in SETTINGS):
            parser.error(f"no setting matches {pattern!r}; validation/settings.py lists them")
    selected_settings = [
        setting
        for setting in SETTINGS
        if any(fnmatch(setting.name, pattern) for pattern in patterns)
    ]

    results, jobs = (
        [],
        (delayed(simulate)(setting, run_count, options.seed) for setting in selected_settings),
    )
    for result in Parallel(options.jobs, return_as="generator")(jobs):
        results.append(result)
        print(f"{len(results)} of {len(selected_settings)}: {result.name}", file=sys.stderr)
    print(*format_tables(results), sep="\n")
    failures = [f"Failed: {failure}." for failure in find_failures(results, run_count)]
    print("\n".join(failures) or "Every criterion is met.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
