import logging
import os
import subprocess
import sys
import textwrap
import threading
import time
from dataclasses import replace

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine.admin import decisions
from kfm_dagster.model import clock, failpoints
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.telemetry import tracing
from tests.cli.shell import run
from tests.engine.pipelines import ASKED, Pipeline
from tests.lab import write_definitions
from tests.protection.chain import chain, deliver
from tests.servers import wait_for
from tests.telemetry.collector import collecting, labels

STAGES = {"operation", "lock", "resolve", "body", "encode", "gate", "store", "commit", "retry"}
ONE_SLOT = """
    from pathlib import Path
    from kfm_dagster.engine import core
    from kfm_dagster.engine import lifecycle
    from kfm_dagster.engine import work

    def run():
        one = work.Work(definition=work.Definition(dataset="data"), body=lambda *_: work.Produced(value=1))
        assert lifecycle.run(core.Engine(home=Path("home").absolute()), [one])[0].attempt.outcome.ok
"""


@pytest.fixture
def collector(monkeypatch):
    with collecting() as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
        yield server
        # The providers would go on sending to a port that is no longer ours.
        server.answers.set()
        for signal in ("traces", "metrics"):
            if channel := tracing._channel_for(signal):
                channel.provider.shutdown()
        tracing._unflushed.clear()
        tracing._channel.cache_clear()


def python(folder, source, **env):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, cwd=folder, env={**os.environ, **env}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_multiprocess_run_sends_its_spans_and_every_metric(tmp_path, collector):
    write_definitions(
        tmp_path,
        """
        import dagster as dg, kfm_dagster as kfm

        calls = []

        @kfm.asset(volatile=False, gates=[lambda table: True], code_version="1")
        def table():
            import pyarrow

            calls.append(1)
            if len(calls) == 1:
                raise kfm.TransientError("a private value")
            return pyarrow.table({"name": ["a private value"] * 3})

        @kfm.asset(deps=[table])
        def broken():
            raise ValueError("a private value")

        def job():
            resources, jobs = {"io_manager": kfm.IdempotentIOManager()}, [dg.define_asset_job("both")]
            return dg.Definitions([table, broken], jobs=jobs, resources=resources).resolve_job_def("both")
        """,
    )
    python(
        tmp_path,
        """
        import dagster as dg, definitions

        with dg.instance_for_test({"telemetry": {"enabled": False}}) as instance:
            dg.execute_job(dg.reconstructable(definitions.job), instance)
        """,
    )
    operations = {
        labels(each)["kfm.dataset"]: each for each in collector.spans if each.name == "kfm.operation"
    }
    table = operations["table"]
    assert {each.name for each in collector.spans if each.trace_id == table.trace_id} == {
        f"kfm.{each}" for each in STAGES
    }
    assert labels(table)["kfm.idempotency_key"].startswith("sha256:")
    assert (labels(operations["broken"])["error.type"], operations["broken"].status.code) == ("ValueError", 2)
    assert b"a private value" not in collector.raw
    assert len({process for _, process, _ in collector.points}) == 2
    expected = {
        **{"retry_events": 1, "lock_failures": 0, "idem_replays": 0, "validation_failures": 0},
        **{"rows_processed": 3, "latency_ms": 2, "idempotency.hits": 0, "idempotency.misses": 2},
        **{"lock.wait_ms": 2, "lock.lost": 0},
    }
    assert {name: collector.total(f"kfm.{name}") for name in expected} == expected
    assert collector.total("kfm.slo.ratio", objective="success") == 1 + 0.5
    used = {name for _, _, has in collector.points for name, _ in has}
    assert used == {"pipeline", "dataset", "outcome", "objective", "kind"}


def test_each_counter_counts_over_many_steps_of_one_process(lab, monkeypatch, collector):
    pipeline = Pipeline(lab, monkeypatch, success=0.25, p95_seconds=600)
    pipeline.engine = replace(pipeline.engine, lock_timeout=0)
    pipeline.run(1, 1, 1)
    pipeline.run(1, replay=True)
    pipeline.run(1, replay=True, gives="other")
    pipeline.run(2, gives="reject")
    with pipeline.engine.session() as session, session.locked(["data[3]"], 0):
        assert pipeline.run(3) == "failed"
    once = [Slot("data", "4")]
    pipeline.run(4, gives=lambda _: once and decisions.invalidate(pipeline.engine, [once.pop()], ASKED))
    expected = {
        **{"idem_replays": 2, "idempotency.hits": 2, "idempotency.replays": 1, "idempotency.divergences": 1},
        **{"validation_failures": 1, "lock_failures": 2, "lock.timeouts": 1, "lock.lost": 1},
    }
    wait_for(lambda: collector.total("kfm.latency_ms") == 9, "the last export")
    assert {name: collector.total(f"kfm.{name}") for name in expected} == expected
    success = pipeline.budget("success")
    assert collector.total("kfm.slo.budget_remaining", objective="success") == success.remaining < 1
    assert collector.total("kfm.slo.burn_rate", objective="success") == success.burn_rate
    assert collector.total("kfm.slo.p95_ms") > 0


def test_spans_flag_sovereignty_and_show_each_retry_and_metrics_estimate_energy(lab, monkeypatch, collector):
    monkeypatch.setenv("KFM_CPU_WATTS", "36")
    monkeypatch.setenv("KFM_CO2_G_PER_KWH", "250")
    pipeline, answers = (
        Pipeline(lab, monkeypatch),
        [1, TimeoutError("a mound"), kfm.TransientError("a mound")],
    )
    rules = kfm.Governance(care_label="sensitive", license="MIT", steward="Us", sovereignty="A nation")
    [sovereign] = pipeline.results("", governance=rules, description="Sites.", gives=lambda _: answers.pop())
    pipeline.run("", dataset="plain")

    @kfm.multi_asset(outs={"a": dg.AssetOut(description="A."), "b": dg.AssetOut()}, governance={"a": rules})
    def both():
        return 1, 2

    started = time.process_time()
    assert sum(each.cpu_seconds for each in lab.run(both).attempts) < time.process_time() - started
    wait_for(lambda: collector.total("kfm.latency_ms") == 4, "the last export of metrics")
    wait_for(lambda: sum(each.name == "kfm.operation" for each in collector.spans) == 3, "the last spans")
    operations = {
        labels(each)["kfm.dataset"]: each for each in collector.spans if each.name == "kfm.operation"
    }
    flags = {name: labels(each)["kfm.sovereignty"] for name, each in operations.items()}
    assert flags == {"data": True, "plain": False, "a": True}
    [body] = [
        each
        for each in collector.spans
        if (each.name, each.parent_span_id) == ("kfm.body", operations["data"].span_id)
    ]
    assert [(each.parent_span_id, labels(each)) for each in collector.spans if each.name == "kfm.retry"] == [
        (body.span_id, {"kfm.try_number": 2, "kfm.cause": "TransientError", "error.type": "TimeoutError"}),
        (body.span_id, {"kfm.try_number": 3, "kfm.cause": "TimeoutError"}),
    ]
    assert not any(each in collector.raw for each in (b"a mound", b"A nation"))
    watt_hours = sovereign.attempt.cpu_seconds / 100
    assert collector.total("kfm.energy_wh", dataset="data") == pytest.approx(watt_hours, rel=1e-9) != 0
    assert collector.total("kfm.co2_g", dataset="data") == pytest.approx(watt_hours / 4, rel=1e-9)
    monkeypatch.setenv("KFM_CPU_WATTS", "many")
    assert pipeline.run("", dataset="plain") == "duplicate"


def test_each_rewrite_of_lineage_counts_once_and_only_when_it_is_committed(lab, monkeypatch, collector):
    def counted(**expected):
        def totals():
            return {kind: collector.total("kfm.lineage_rewrites", kind=kind) for kind in expected}

        wait_for(lambda: totals() == expected, f"the counts {expected}")

    def die(point):
        if point == "takedown.before_commit":
            raise kfm.KfmError("It ends here.")

    chain()
    for revision in (1, 2):
        deliver(revision, 37 + revision)
        run("materialize")
    counted(rollback=0, relabel=0, takedown=0, purge=0)
    run("rollback layer --reason r")
    counted(rollback=1, relabel=0, takedown=0, purge=0)
    with monkeypatch.context() as patch:
        patch.setattr(failpoints, "reached", die)
        run("takedown layer --reason r --yes", code=1)
    for _ in range(2):
        run("takedown layer --reason r --yes")
    run(f"purge layer --checksum {lab.state('layer').artifact.checksum} --reason r --yes")
    counted(rollback=1, relabel=0, takedown=1, purge=1)
    chain('"restricted"')
    run("materialize sites")
    counted(rollback=1, relabel=2, takedown=1, purge=1)
    assert collector.total("kfm.lineage_rewrites", dataset="tidy") == 1


def test_steps_end_while_the_collector_hangs_and_no_threads_pile_up(lab, monkeypatch, collector, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    monkeypatch.setattr(tracing, "_PATIENCE", 0.05)
    collector.answers.clear()
    pipeline = Pipeline(lab, monkeypatch)
    assert [pipeline.run(each) for each in range(4)] == ["published"] * 4
    assert sum("force_flush" in each.name for each in threading.enumerate()) == 2
    assert "did not take this step's telemetry" in caplog.text


def test_a_process_exits_while_the_collector_hangs(tmp_path, collector):
    collector.answers.clear()
    source = ONE_SLOT + "    run()\n    print('done')"
    assert python(tmp_path, source, OTEL_EXPORTER_OTLP_TIMEOUT="600") == "done\n"
    assert collector.spans


def test_nothing_is_imported_unasked_and_the_users_own_providers_are_used(tmp_path):
    source = """
    import sys
    run()
    print(any(name.startswith("opentelemetry") for name in sys.modules))

    from opentelemetry import metrics, trace
    from opentelemetry.sdk.metrics import MeterProvider, export
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    trace.set_tracer_provider(tracers := TracerProvider())
    tracers.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter()))
    metrics.set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
    run()
    print(reader.get_metrics_data().to_json())
    """
    output = python(tmp_path, ONE_SLOT + source)
    assert output.startswith("False\n")
    assert '"kfm.operation"' in output
    assert '"kfm.latency_ms"' in output


def test_the_global_provider_is_left_alone_and_the_key_is_logged(lab, monkeypatch, collector, caplog):
    from opentelemetry import trace

    with caplog.at_level(logging.INFO, "kfm_dagster"):
        [result] = Pipeline(lab, monkeypatch).results(1)
    wait_for(lambda: collector.spans, "the spans")
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    assert result.attempt.key in caplog.text


def test_a_wrong_setting_stops_no_run(lab, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "nonesuch")
    assert Pipeline(lab, monkeypatch).run(1, gives=kfm.TransientError()) == "failed"
    assert Pipeline(lab, monkeypatch).run(1) == "published"
    assert caplog.text.count("nonesuch for traces is not installed") == 1
    assert "nonesuch" in tracing.export_problem()


def test_the_probe_believes_only_the_exporters_result(collector, monkeypatch):
    assert tracing.export_problem() is None
    assert ([each.name for each in collector.spans], collector.total("kfm.probes")) == (["kfm.probe"], 1)
    collector.status = 400
    assert "did not accept" in tracing.export_problem()
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert "No exporter" in tracing.export_problem()


def test_histograms_tell_long_steps_apart(collector):
    for minutes in (1, 15, 200):
        tracing._writer("metrics").lock_wait(minutes * 60)
        attempt = Attempt(
            id="a", slot=Slot("d"), pipeline="p", at=clock.now(), outcome=Outcome.PUBLISHED, reason=""
        )
        tracing.report(replace(attempt, seconds=minutes * 60))
    tracing.flush()
    wait_for(lambda: collector.total("kfm.latency_ms") == collector.total("kfm.lock.wait_ms") == 3, "metrics")
    for point in (each for each in collector.points.values() if hasattr(each, "bucket_counts")):
        assert (max(point.bucket_counts), point.bucket_counts[-1]) == (1, 0)


@pytest.mark.parametrize(
    ("protocol", "advice"),
    [("http/json", "Install opentelemetry-exporter-otlp-json-http"), ("json", "otlp over json")],
)
def test_protobuf_is_never_sent_in_place_of_another_protocol(
    collector, monkeypatch, caplog, protocol, advice
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    with tracing.span("kfm.lock"):
        pass
    tracing.flush()
    assert advice in caplog.text
    assert advice in tracing.export_problem()
    assert collector.raw == b""
