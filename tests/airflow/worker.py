"""Runs Airflow's commands, one for each line of its input, so that Airflow starts only once."""

import json
import os
import sys
import traceback
from pathlib import Path


def run(arguments):
    from airflow.cli.cli_parser import get_parser

    try:
        parsed = get_parser().parse_args(arguments)
        parsed.func(parsed)
    except SystemExit as ended:
        print(ended.code)
        return int(bool(ended.code))
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def main():
    answers, started = os.fdopen(os.dup(1), "w"), dict(os.environ)
    for line in sys.stdin:
        asked = json.loads(line)
        os.chdir(asked["folder"])
        os.environ.clear()
        os.environ.update({**started, **asked["environment"]})
        with Path(asked["log"]).open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        code = run(asked["arguments"])
        sys.stdout.flush()
        sys.stderr.flush()
        print(json.dumps([code, "dagster" in sys.modules]), file=answers, flush=True)


if __name__ == "__main__":
    main()
