import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from kfm_dagster.cli.main import main
from tests import servers

PAGE = (servers.ROOT / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def pattern(shown):
    return ".*".join(r"\s+".join(map(re.escape, part.split())) for part in shown.split("..."))


def output_of(command):
    """A bare `kfm` command runs in this process, which saves two seconds each time."""
    program, *arguments = shlex.split(command)
    if program == "cd":
        os.chdir(*arguments)
        return ""
    if program == "kfm" and "||" not in arguments:
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_tutorial_works_as_written(tmp_path, monkeypatch):
    (clone := tmp_path / "clone").mkdir()
    for name in ("pyproject.toml", "definitions.py"):
        shutil.copy(servers.ROOT / name, clone)
    monkeypatch.chdir(clone)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for step in re.split(r"(?m)^\$ ", "".join(blocks("console")))[1:]:
        command, *shown = step.splitlines()
        output = output_of(command)
        for line in shown:
            assert re.search(rf"(?m)^\s*{pattern(line)}\s*$", output), f"{command}\n{line}\n{output}"
    (code,) = blocks("python")
    assert code in (tmp_path / "weather/definitions.py").read_text()
