import json
import subprocess

import pytest
import yaml

from shoal.actors.gateway.telemetry.context import track_request
from shoal.actors.gateway.telemetry.request_log import RequestLog, check_log_writable
from shoal.actors.gateway.telemetry.tracing import RequestTracer
from shoal.api.errors import ApiError
from shoal.configs.errors import StartupError
from shoal.configs.settings import build_settings
from tests.support.services.monitoring import MONITORING, collecting_traces, require_program, span_attributes
from tests.support.services.server import wait_for

TRACE = "12" * 16
PARENT = "34" * 8


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_callers_choice_to_sample_holds_and_a_malformed_parent_begins_a_new_trace(scheme):
    with collecting_traces(scheme) as collector:
        tracing = RequestTracer(collector.url)
        for name, parent in {"on": f"00-{TRACE}-{PARENT}-01", "off": f"00-{TRACE}-{PARENT}-00", "bad": "00-x"}.items():
            with (
                pytest.raises(ApiError),
                track_request([tracing], "POST /a", {"traceparent": parent, "x-request-id": name}),
            ):
                raise ApiError("about a secret", 503, code="no_replica")
        tracing.close()
    spans = {span_attributes(span)["shoal.request_id"]: span for span in collector.spans}
    assert {name: span.parent_span_id.hex() for name, span in spans.items()} == {"on": PARENT, "bad": ""}
    assert spans["on"].trace_id.hex() == TRACE != spans["bad"].trace_id.hex()
    assert (span_attributes(spans["on"])["error.type"], spans["on"].status.code) == ("no_replica", 2)
    assert "secret" not in str(spans)


def test_the_log_follows_a_rotation_and_outlasts_a_folder_that_is_away(tmp_path, caplog):
    def call(name):
        with track_request([log], "GET /a", {"x-request-id": name}) as context:
            context.status = 200

    (folder := tmp_path / "logs").mkdir()
    log = RequestLog(str(path := folder / "requests"))
    call("first")
    wait_for(lambda: path.exists() and path.read_text())
    folder.rename(tmp_path / "old")
    call("lost")
    wait_for(lambda: "losing lines" in caplog.text)
    folder.mkdir()
    call("second")
    log.close()
    assert [json.loads(file.read_text())["request_id"] for file in (tmp_path / "old/requests", path)] == [
        "first",
        "second",
    ]
    with pytest.raises(StartupError, match="No such file"):
        check_log_writable(str(tmp_path / "absent/requests"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"otlp_traces_endpoint": "localhost:4317"}, "grpc://HOST:PORT"),
        ({"request_log": "-", "ray_address": "auto"}, "needs a file"),
    ],
)
def test_settings_that_cannot_work_are_refused(flags, cause):
    with pytest.raises(StartupError, match=cause):
        build_settings({}, {"model": "m"} | flags)


# For each alert, series in which it must fire. In the healthy ones it must not.
LABELS = 'instance="a",job="shoal",model_name="m"'
HEALTHY = {
    'up{instance="a",job="shoal"}': "1x60",
    f'shoal_replicas{{{LABELS},state="ready"}}': "2x60",
    f"shoal_replicas_desired{{{LABELS}}}": "2x60",
    f"shoal_controller_up{{{LABELS}}}": "1x60",
    f'shoal_calls_total{{{LABELS},status="200"}}': "0+1000x60",
    f'shoal_calls_total{{{LABELS},status="503"}}': "0+1x60",
    f'shoal_requests_refused_total{{{LABELS},reason="queue_full"}}': "5x60",
    f'vllm:time_to_first_token_seconds_bucket{{{LABELS},le="1"}}': "0+100x60",
    f'vllm:time_to_first_token_seconds_bucket{{{LABELS},le="60"}}': "0+100x60",
    f'vllm:time_to_first_token_seconds_bucket{{{LABELS},le="+Inf"}}': "0+100x60",
    f'vllm:inter_token_latency_seconds_bucket{{{LABELS},le="0.1"}}': "0+100x60",
    f'vllm:inter_token_latency_seconds_bucket{{{LABELS},le="60"}}': "0+100x60",
    f'vllm:inter_token_latency_seconds_bucket{{{LABELS},le="+Inf"}}': "0+100x60",
    f"vllm:num_preemptions_total{{{LABELS}}}": "0+1x60",
    f'vllm:request_success_total{{{LABELS},finished_reason="stop"}}': "0+100x60",
    f'shoal_kv_store_down{{{LABELS},tier="redis"}}': "0x60",
    f"shoal_expert_imbalance{{{LABELS}}}": "1.1x60",
}
TROUBLES = [
    ("up", "0x60", {"ShoalUnreachable"}),
    ('state="ready"', "0x60", {"ShoalNoReplica", "ShoalShortOfReplicas"}),
    ('state="ready"', "1x60", {"ShoalShortOfReplicas"}),
    ("shoal_controller_up", "0x60", {"ShoalControllerAway"}),
    ('status="503"', "0+50x60", {"ShoalCallsFail"}),
    ("queue_full", "0+1x60", {"ShoalShedsLoad"}),
    ('le="1"', "0+50x60", {"ShoalSlowFirstToken"}),
    ('le="0.1"', "0+50x60", {"ShoalSlowTokens"}),
    ("preemptions", "0+50x60", {"ShoalPreempts"}),
    ("store_down", "1x60", {"ShoalStoreDown"}),
    ("imbalance", "2x60", {"ShoalExpertsUneven"}),
    ("up", "1x60", set()),
]


def test_promtool_accepts_the_rules_and_each_alert_fires_in_its_own_trouble_alone(tmp_path):
    rules = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
    assert {rule["alert"] for rule in rules} == set().union(*(alerts for _, _, alerts in TROUBLES))
    cases = []
    for part, values, alerts in TROUBLES:
        series = HEALTHY | {next(name for name in HEALTHY if part in name): values}
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts]
        check = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "45m",
            "exp_samples": firing,
        }
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        cases.append({"interval": "1m", "input_series": inputs, "promql_expr_test": [check]})
    (tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": cases}))
    for command in (["check", "config", MONITORING / "prometheus.yaml"], ["test", "rules", tmp_path / "cases.yaml"]):
        result = subprocess.run([require_program("promtool"), *command], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
