"""Sensors evaluated, and their runs carried out, as the daemon would but in this process."""

import dagster as dg

import kfm_dagster as kfm
from kfm_dagster.plugin.internals import RANGE_END, RANGE_START, partitions_of
from kfm_dagster.plugin.sensing.telling import TickFailed
from tests.lab import SILENT


class Watch:
    def __init__(self, lab, assets, watched=None, resources=None, **options):
        self.lab, self.cursors = lab, {}
        self.sensors = kfm.sensors(watched or assets, **options)
        resources = {"io_manager": lab.io, **(resources or {})}
        defs = dg.Definitions(assets=assets, sensors=self.sensors, resources=resources)
        self.repository = defs.get_repository_def()

    def tick(self, job="sources"):
        """`said` is its message. If it `failed`, its cursor is not saved."""
        with (
            dg.build_sensor_context(
                instance=self.lab.instance,
                repository_def=self.repository,
                resources={"io_manager": self.lab.io},
                cursor=self.cursors.get(job),
            ) as context,
            partitions_of(self.lab.instance),
        ):
            try:
                self.last = self.repository.get_sensor_def(f"kfm_{job}").evaluate_tick(context)
            except TickFailed as error:
                self.last, self.said, self.failed = None, str(error), True
                return []
        self.cursors[job], self.said, self.failed = self.last.cursor, self.last.skip_message, False
        return self.last.run_requests

    def launch(self, request):
        return self.repository.get_job(request.job_name).execute_in_process(
            asset_selection=request.asset_selection,
            tags=request.tags,
            run_config={**request.run_config, **SILENT},
            instance=self.lab.instance,
            raise_on_error=False,
        )

    def step(self):
        """One tick and its runs, which are given as in "raw+clean[a..c]"."""
        requests = self.tick()
        for request in requests:
            self.launch(request)
        return [named(request) for request in requests]

    def settle(self):
        done = []
        while runs := self.step():
            done += runs
            assert len(done) < 100, done
        return done


def named(request):
    tags = request.tags
    span = f"{tags[RANGE_START]}..{tags[RANGE_END]}" if RANGE_START in tags else request.partition_key
    return "+".join(key.to_user_string() for key in request.asset_selection) + (f"[{span}]" if span else "")
