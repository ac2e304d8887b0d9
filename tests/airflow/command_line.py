"""`kfm` in one process of its own, so that Airflow is imported once, and never into the tests' process."""

import json
import os
import shlex
import subprocess
import sys
import traceback
from pathlib import Path


class CommandLine:
    def __init__(self, environment, folder):
        self._out, self._err = folder / "out", folder / "err"
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.has_imported_airflow, self.said = False, ""

    def close(self):
        self._process.kill()
        self._process.communicate()

    def run(self, project, line, code=0):
        """Gives the JSON, if that is asked for, and otherwise all that it printed."""
        asked = [shlex.split(line), project.folder, project.environment, self._out, self._err]
        print(json.dumps(asked, default=str), file=self._process.stdin, flush=True)
        ended, self.has_imported_airflow = json.loads(self._process.stdout.readline())
        out = self._out.read_text()
        self.said = out + self._err.read_text()
        assert ended == code, self.said
        return json.loads(out) if "--json" in line else self.said


def _serve():
    from kfm_dagster.cli.main import main

    answers, started = os.fdopen(os.dup(1), "w"), dict(os.environ)
    for line in sys.stdin:
        arguments, folder, environment, *outputs = json.loads(line)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(started | environment)
        for descriptor, path in enumerate(outputs, 1):
            with Path(path).open("w") as file:
                os.dup2(file.fileno(), descriptor)
        try:
            main.main(arguments, "kfm")
        except SystemExit as ended:
            code = ended.code or 0
        except Exception:
            traceback.print_exc()
            code = None
        sys.stdout.flush()
        sys.stderr.flush()
        print(json.dumps([code, "airflow" in sys.modules]), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
