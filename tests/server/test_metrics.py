"""The counts, and the dashboard's queries against a real Prometheus."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest

from support.commands import eventually, free_port, require_programs
from support.servers import fetch, serving

DASHBOARD = Path(__file__).parents[2] / "docs" / "grafana-dashboard.json"


def test_counts_worked_by_hand(tiny):
    with serving(tiny()) as server:
        for samples in (1, 2):
            usage = server.complete(list(range(40)), max_tokens=5, n=samples).usage
        assert usage.prompt_tokens_details.cached_tokens == 32
        server.post("/v1/completions", {})
        server.assert_all_free()
        expected = {
            "prompt_tokens_total": 80,
            "prefix_cache_hits_total": 32,
            "generation_tokens_total": 15,
            "time_to_first_token_seconds_count": 3,
            "inter_token_latency_seconds_count": 12,
            "e2e_request_latency_seconds_count": 3,
            "request_errors_total": 1,
            "num_requests_running": 0,
            "num_requests_waiting": 0,
            "kv_cache_usage_perc": 0,
        }
        eventually(lambda: {name: server.metric(name) for name in expected} == expected)


@pytest.mark.service
def test_prometheus_answers_every_query_of_the_dashboard(server, tmp_path):
    require_programs("prometheus")
    scrape = {
        "job_name": "minivllm",
        "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
    }
    settings = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [scrape]}
    (tmp_path / "p.yml").write_text(json.dumps(settings))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=p.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def values(query):
        query = query.replace("$model", ".*").replace("$__rate_interval", "1m")
        status, _, body = fetch(f"http://{address}/api/v1/query?{urlencode({'query': query})}")
        assert status in (200, 503), body
        return (
            [one["value"][1] for one in json.loads(body)["data"]["result"]] if status == 200 else []
        )

    def has_rates():
        server.complete()
        with suppress(OSError):
            return values("rate(minivllm:prompt_tokens_total[1m]) > 0")

    with subprocess.Popen(
        ["prometheus", *flags], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as process:
        try:
            eventually(has_rates, 60)
            for panel in json.loads(DASHBOARD.read_text())["panels"]:
                for target in panel["targets"]:
                    found = values(target["expr"])
                    assert found and "NaN" not in found, target["expr"]
        finally:
            process.kill()
