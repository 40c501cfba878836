"""The command behind `nox -s plan` and `nox -s release`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from train.commands import TrainError, git
from train.commit import draft_changelog
from train.distributions import Index
from train.plan import Plan, make_plan
from train.release import release


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="train", description="Release each package that has changelog fragments."
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan; change nothing")
    parser.add_argument("--publish-url", help="upload here (default: publish nothing)")
    parser.add_argument("--check-url", help="the simple API of the same index")
    options = parser.parse_args(argv)
    if bool(options.publish_url) != bool(options.check_url):
        parser.error("--publish-url and --check-url go together")
    index = Index(options.publish_url, options.check_url) if options.publish_url else None

    try:
        root = Path(git(Path.cwd(), "rev-parse", "--show-toplevel"))
        plan = make_plan(root)
        _show(root, plan)
        if not options.dry_run:
            release(root, plan, index)
    except TrainError as error:
        print(f"{error}\nThe train stopped. Mend that, and run it again.", file=sys.stderr)
        return 1
    return 0


def _show(root: Path, plan: Plan) -> None:
    for old, new in zip(plan.before, plan.after, strict=True):
        if new in plan.boarding:
            print(f"{new.name} {old.version} -> {new.version}\n\n{draft_changelog(root, new)}\n")
        else:
            print(f"{old.name} stays at {old.version}: it has no fragments")


if __name__ == "__main__":
    sys.exit(main())
