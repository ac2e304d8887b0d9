"""Things of ours that a body can name. None has bytecode of the user's, so each Python gives one version."""

from functools import partial

import kfm_dagster as kfm
from kfm_dagster import testing


def reached():
    named = {name: getattr(kfm, name) for name in NAMES}
    named |= {
        "the package": kfm,
        "testing": testing,
        "assert_idempotent": testing.assert_idempotent,
        "an asset": kfm.asset(name="a")(lambda: 1),
        "a manager": kfm.IdempotentIOManager(),
        "a manager's load": kfm.IdempotentIOManager().load,
        "a verdict": kfm.Verdict(True),
        "a retry's call": kfm.Retry().call,
        "a step's emit": kfm.Step.emit,
        "a webhook's verify": kfm.WebhookSink.verify,
        "an inbox's claim": kfm.Inbox.claim,
    }
    return {name: partial(print, thing) for name, thing in named.items()}


NAMES = (
    *("Bias", "Candidate", "Continuity", "Drift", "EventSource", "Expectations", "ExportSink", "Gate"),
    *("Governance", "H3Mask", "IdempotentIOManager", "Inbox", "JsonLinesSink", "JsonSchema", "KfmComponent"),
    *("KfmError", "LakeFSSink", "Objectives", "OutboxEntry", "Retry", "Shacl", "Sink", "SnsSink", "Source"),
    *("SqsSink", "Step", "TransientError", "Verdict", "WebhookSink", "Within", "asset", "event_key", "jobs"),
    "sensors",
)
