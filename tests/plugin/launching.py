"""Our jobs in this process, on the definitions in the working directory."""

import re
import runpy
from dataclasses import dataclass

import yaml
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution.api import execute_run

from tests.lab import SILENT

ASKED = {"who": "steward", "reason": "a test"}


def forms_in(text):
    """Each job that a message names, with its form as the Launchpad would read it."""
    named = re.findall(r"(?m)launch the job kfm_(\w+)(?: with (\{.*\})$)?", text)
    return [
        (job, yaml.safe_load(form)["ops"][f"kfm_{job}_form"]["config"] if form else {}) for job, form in named
    ]


@dataclass
class Launched:
    action: str
    form: dict
    run_id: str
    root: str
    # The log's messages, and then the error.
    text: str
    metadata: dict

    def rows(self, table):
        return [each.data for each in self.metadata[table].records]


class Launchpad:
    def __init__(self, instance):
        self.instance = instance
        self.reload()

    def reload(self):
        self.defs = runpy.run_path("definitions.py")["defs"]

    def __call__(self, action, *, ok=True, **form):
        return self._run(action, form, ok, None)

    def again(self, first, *, ok=True):
        """As Dagster's re-execution and its run retries do."""
        return self._run(first.action, first.form, ok, first)

    def _run(self, action, form, ok, parent):
        job = self.defs.resolve_job_def(f"kfm_{action}")
        config = {**SILENT, "ops": {f"kfm_{action}_form": {"config": form}}}
        related = {"root_run_id": parent.root, "parent_run_id": parent.run_id} if parent else {}
        tags = {f"dagster/{name}": value for name, value in related.items()}
        run = self.instance.create_run_for_job(job, run_config=config, tags=tags, **related)
        result = execute_run(InMemoryJob(job), run, self.instance)
        logged = [
            each.user_message for each in self.instance.all_logs(run.run_id) if not each.is_dagster_event
        ]
        failures = [each.step_failure_data.error for each in result.get_step_failure_events()]
        text = "\n".join([*logged, *map(str, failures)])
        assert result.success is ok, text
        outputs = [each.step_output_data.metadata for each in result.all_events if each.is_successful_output]
        return Launched(
            action, form, run.run_id, parent.root if parent else run.run_id, text, next(iter(outputs), {})
        )
