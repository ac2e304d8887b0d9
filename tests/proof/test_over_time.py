"""Files that come late, revised and out of order end as a plain recomputation does, whoever runs what."""

import os
import random
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import timedelta

import dagster as dg
import pytest

from kfm_dagster.engine.queries import versions
from kfm_dagster.model.records import Outcome
from kfm_dagster.plugin.internals import RANGE_END, RANGE_START
from kfm_dagster.plugin.sensing import backoff
from tests.lab import SILENT
from tests.plugin.test_sensors import files_settle_at_once  # noqa: F401
from tests.plugin.ticks import Watch, named
from tests.proof.calendar_graphs import CLOCK_CHANGES, Calendar, as_asset, draw, recompute

# For a longer search: SEEDS=100 pytest tests/proof/test_over_time.py
SEEDS = range(int(os.environ.get("SEEDS", "3")))
_MOST_TICKS = 40


class History:
    def __init__(self, lab, chance, calendar, nodes):
        self.lab, self.chance, self.calendar = lab, chance, calendar
        self.nodes = {each.name: each for each in nodes}
        self.watch = Watch(lab, [as_asset(each, calendar) for each in nodes])
        # By dataset and partition, the text of each revision.
        self.files = defaultdict(lambda: defaultdict(dict))
        self.queued, self.outcomes = [], Counter()
        print(*nodes, sep="\n")

    def deliveries(self):
        """Every file once and some again, in order at first, and then in any."""
        slots = [
            (each.name, key) for each in self.nodes.values() if not each.parent for key in self.keys(each)
        ]
        late = self.chance.sample(slots, 2)
        revised = [(*self.chance.choice(slots), revision) for revision in (1, 9, 10, 11, 12)]
        rest = [*((*each, 2) for each in late), *revised]
        return [(*each, 2) for each in slots if each not in late], self.chance.sample(rest, len(rest))

    def keys(self, node):
        return self.calendar.keys(node.grain)

    def deliver(self, dataset, key, revision):
        self.files[dataset][key][revision] = text = str(self.chance.randrange(1000))
        self.lab.write(f"{dataset}/{key}_{revision}.txt", text)

    def act(self):
        self.chance.choice([self.tick, self.tick, self.tick_into_a_queue, self.run, self.run, self.run])()

    def tick(self):
        """The sensor asks for nothing that a step then refuses."""
        requests = self.watch.tick()
        assert not self.watch.failed, self.watch.said
        for request in self.chance.sample(requests, len(requests)):
            result = self.launch(request.asset_selection, request.tags, f"sensor {named(request)}")
            assert result.success, [each.step_failure_data.error for each in result.get_step_failure_events()]
        return requests

    def tick_into_a_queue(self):
        """Its runs start only after whatever happens before the next such tick."""
        self.empty_the_queue()
        self.queued = self.watch.tick()

    def empty_the_queue(self):
        while self.queued:
            request = self.queued.pop()
            self.launch(request.asset_selection, request.tags, f"queued {named(request)}")

    def run(self):
        """One partition or a range, as from a schedule or the UI. It may well be refused."""
        nodes = list(self.nodes.values())
        node = self.chance.choice([*nodes, *(each for each in nodes * 2 if each.lags or not each.parent)])
        keys = self.keys(node)
        first, last = sorted(self.chance.choices(range(len(keys)), k=2))
        tags = self.chance.choice(
            [{"dagster/partition": keys[last]}, {RANGE_START: keys[first], RANGE_END: keys[last]}]
        )
        self.launch([dg.AssetKey(node.name)], tags if keys[0] else {}, f"run {node.name} {[*tags.values()]}")

    def launch(self, selection, tags, what):
        result = self.watch.repository.get_implicit_global_asset_job_def().execute_in_process(
            asset_selection=selection,
            tags=tags,
            run_config=SILENT,
            instance=self.lab.instance,
            raise_on_error=False,
        )
        ended = {
            slot: each for slot, (each, _) in versions.attempts_of_run(self.lab.engine, result.run_id).items()
        }
        print(what, {str(slot): each.outcome.value for slot, each in ended.items() if len(ended) < 20})
        self.outcomes.update(each.outcome for each in ended.values())
        for name in {slot.dataset for slot in ended}:
            # What ended well is right for the inputs' heads, and a total is right all the way back.
            node, heads = self.nodes[name], self.heads(name)
            right = self.recomputed(node, self.heads(node.parent.name) if node.parent else {})
            served = [
                slot.partition for slot, each in ended.items() if slot.dataset == name and each.outcome.ok
            ]
            assert {key: heads.get(key) for key in served} == {key: right.get(key) for key in served}, what
        return result

    def heads(self, name):
        engine = self.lab.engine
        return {each.slot.partition: engine.load(each.artifact) for each in engine.heads(name)}

    def recomputed(self, node, parent):
        greatest = {key: texts[max(texts)] for key, texts in self.files[node.name].items()}
        return recompute(node, self.calendar, greatest, parent)

    def settle(self):
        self.empty_the_queue()
        # The first day of an asset that reads only the day before has no input, so no sensor starts it.
        for each in (each for each in self.nodes.values() if each.window[1] < 0):
            self.launch([dg.AssetKey(each.name)], {"dagster/partition": self.calendar.days[0]}, "first day")
        assert any(not self.tick() for _ in range(_MOST_TICKS)), "The sensor never comes to rest."
        right = {}
        for name, node in self.nodes.items():
            right[name] = self.recomputed(node, right[node.parent.name] if node.parent else {})
        assert {name: self.heads(name) for name in self.nodes} == right, self.watch.said


@pytest.mark.parametrize("change", CLOCK_CHANGES)
@pytest.mark.parametrize("seed", SEEDS)
def test_every_head_ends_as_recomputed_and_no_total_comes_from_a_stale_chain(lab, monkeypatch, seed, change):
    monkeypatch.setattr(backoff, "FIRST_WAIT", 0)
    chance, hourly = random.Random(f"{seed} {change}"), seed % 3 == 0
    calendar = Calendar(CLOCK_CHANGES[change] - timedelta(1 if hourly else 2), 3 if hourly else 5)
    assert len(calendar.hours) - 24 * calendar.length == {"forward": -1, "back": 1}[change]
    history = History(lab, chance, calendar, draw(chance, hourly=hourly))
    on_time, others = history.deliveries()
    for each in on_time:
        history.deliver(*each)
    # The last day begins to exist half-way, when some of its files are there already.
    for history.calendar, some in (
        (replace(calendar, length=calendar.length - 1), others[:3]),
        (calendar, others[3:]),
    ):
        with history.calendar.as_now():
            for each in some:
                for _ in range(chance.randint(0, 3)):
                    history.act()
                print("deliver", each)
                history.deliver(*each)
            history.settle()
    assert history.outcomes[Outcome.PUBLISHED]
