import json
from itertools import pairwise

import numpy as np
import pytest

from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_bench.workloads.workload import WorkloadSource
from support.models import BOS


def build(model="", seed=0, max_len=10**6, **options):
    return WorkloadSource(WorkloadOptions(**options), str(model), seed).workload(16, max_len)


def test_ranges_include_both_ends_and_counts_are_exact():
    workload = build(input_len="1:3", output_len="2:3", num_prompts=200)
    jobs = workload.jobs(50)
    assert {len(job.prompt) for job in jobs} == {1, 2, 3}
    assert {job.output_len for job in jobs} == {2, 3}
    assert sum(len(job.prompt) for job in jobs) == workload.describe()["input_tokens"]


def test_the_seed_fixes_the_requests_and_other_options_leave_them_alone():
    def prompts(**options):
        return [job.prompt for job in build(input_len="5:50", **options).jobs(999)]

    assert prompts() == prompts(request_rate=3, output_len="1:9") != prompts(seed=1)
    assert build().describe()["fingerprint"] == build(seed=1).describe()["fingerprint"]
    assert build().describe()["fingerprint"] != build(max_concurrency=2).describe()["fingerprint"]


def test_shared_prefixes():
    a, b, c = (
        job.prompt
        for job in build(input_len=20, prefix_len=8, num_prefixes=2, num_prompts=3).jobs(10**6)
    )
    assert a[:8] == c[:8] != b[:8] and a[8] != c[8] and len(a) == 20


@pytest.mark.parametrize("burstiness", [0.25, 1, 16])
def test_gaps_have_the_asked_rate_and_a_gamma_spread(burstiness):
    jobs = build(input_len=1, num_prompts=20000, request_rate=4, burstiness=burstiness).jobs(9)
    gaps = [b.arrival - a.arrival for a, b in pairwise(jobs)]
    assert np.mean(gaps) == pytest.approx(0.25)
    assert np.std(gaps) / 0.25 == pytest.approx(burstiness**-0.5, rel=0.05)


@pytest.fixture
def mooncake(tmp_path):
    rows = [(2000, 1100, 40, [0, 1, 2]), (1000, 600, 8, [0, 3]), (5000, 1024, 900, [0, 1])]
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    (tmp_path / "m.jsonl").write_text(
        "\n".join(json.dumps(dict(zip(keys, row, strict=True))) for row in rows)
    )
    return tmp_path / "m.jsonl"


@pytest.mark.parametrize(("scale", "block"), [(1, 512), (0.25, 128)])
def test_mooncakes_sharing_survives_scaling(mooncake, scale, block):
    a, b, c = (job.prompt for job in build(trace=mooncake, scale_lengths=scale).jobs(10**6))
    assert a[:block] == b[:block] and a[block] != b[block] and a[: 2 * block] == c
    assert len(a) == 1100 * scale


def test_trace_times_are_sorted_and_sped_up_only_on_request(mooncake):
    assert [job.arrival for job in build(trace=mooncake).jobs(9)] == [0, 0, 0]
    jobs = build(trace=mooncake, trace_times=True, trace_speed=2).jobs(9)
    assert [(job.arrival, job.output_len) for job in jobs] == [(0, 8), (0.5, 40), (2, 900)]


def test_long_requests_are_refused_or_clipped_and_counted(mooncake):
    with pytest.raises(ValueError, match="2 of 3 requests are past the limit of 1,000"):
        build(trace=mooncake, max_len=1000).check_fits(1000)
    clipped = build(trace=mooncake, max_len=1000, clip_lengths=True).describe()
    assert (clipped["input_lens"], clipped["output_lens"]) == ([960, 600, 500], [40, 8, 500])
    assert (clipped["clipped_requests"], clipped["scaled_requests"]) == (2, 0)


def test_taking_a_part_of_a_file_is_said(mooncake):
    described = build(trace=mooncake, num_prompts=2).describe()
    assert "first 2 of 3" in described["notes"][0] and described["source"]["requests"] == 3


def test_a_file_of_prompts(tiny, tmp_path):
    (tmp_path / "p.jsonl").write_text(
        '{"prompt": "Hi", "max_tokens": 3}\n{"prompt_token_ids": [9]}'
    )
    jobs = build(tiny(), prompts=tmp_path / "p.jsonl").jobs(259)
    assert [job[:2] for job in jobs] == [([BOS, 39, 72], 3), ([9], 128)]


@pytest.mark.parametrize(
    "options",
    [
        {"trace": "t", "input_len": 5},
        {"trace": "t", "prompts": "p"},
        {"trace_times": True},
        {"input_len": 4, "prefix_len": 5},
        {"num_prompts": "all"},
    ],
)
def test_options_that_would_be_ignored_are_refused(options):
    with pytest.raises(ValueError, match="--"):
        WorkloadOptions(**options)
