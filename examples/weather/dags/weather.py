"""Every day, look at each year's file. Only a new or revised one causes work."""

import re

import storm_steps as steps
from airflow.sdk import dag
from airflow.sdk import task as plain_task

from kfm_dagster.airflow import task

storms = task(steps.storms, source=steps.FILES)
kansas = task(steps.kansas, gates=[steps.each_event_once], governance=steps.OPEN_DATA)
casualties = task(steps.casualties, gates=[steps.plausible], governance=steps.OPEN_DATA)


@plain_task
def years() -> list[str]:
    names = " ".join(each.name for each in steps.INCOMING.glob("StormEvents_details-*.csv.gz"))
    return sorted(set(re.findall(r"_d(\d{4})_c", names)))


@dag(schedule="@daily")
def weather() -> None:
    casualties(kansas.expand(storms=storms.expand(partition=years())))


weather()
