import json
from itertools import pairwise

import numpy as np
import pytest

from minivllm.text.prompt_file import parse_prompts
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_bench.workloads.workload import WorkloadSource
from support.commands import minivllm, record_of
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
    with pytest.raises(ValueError, match="2 of 3 requests are past the context length of 1,000"):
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
        {"trace_block_size": 16},
        {"input_len": 4, "prefix_len": 5},
        {"num_prompts": "all"},
    ],
)
def test_options_that_would_be_ignored_are_refused(options):
    with pytest.raises(ValueError, match="--"):
        WorkloadOptions(**options)


@pytest.fixture
def alibaba(tmp_path):
    """Twenty prompts of 512 tokens, in ids of 16, that share their first 64."""
    rows = [
        {"chat_id": i, "timestamp": 3.125 * i, "input_length": 512, "output_length": 8}
        | {"hash_ids": [0, 1, 2, 3, *range(4 + 28 * i, 32 + 28 * i)]}
        for i in range(20)
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "a.jsonl"


def hit_rate(model, trace, *flags):
    record = record_of("tune", "cache", "--model", model, "--trace", trace, *flags)
    return record["unbounded"]["hit_rate"]


def test_alibabas_ids_are_16_tokens_and_its_times_seconds(tiny, alibaba):
    assert hit_rate(tiny(), alibaba, "--block-size", 16) == 19 * 64 / (20 * 512)
    described = build(trace=alibaba, trace_times=True, num_prompts="all").describe()
    assert described["span_seconds"] == 59.375
    assert "as 16 tokens" in described["notes"][0] and "timestamp in s" in described["notes"][-1]
    assert "not used without --trace-times" in build(trace=alibaba).describe()["notes"][-1]


def test_flags_give_a_traces_units(tiny, alibaba):
    assert hit_rate(tiny(), alibaba, "--trace-block-size", 32) == 19 * 128 / (20 * 512)
    assert build(trace=alibaba, trace_times=True, trace_time_unit="ms").jobs(9)[8].arrival == 0.025


def test_a_block_of_several_ids_hits_only_if_all_are_equal(tiny, tmp_path):
    (tmp_path / "t").write_text("in,out,hash_ids\n48,1,1 2 3\n48,1,9 2 3\n")
    assert hit_rate(tiny(), tmp_path / "t", "--block-size", 32) == 0


CSV = 'prompt,output_tokens_count\n"Name a river, please.",7\n"Two lines:\nsecond line",9\n'
TEXTS = ["Name a river, please.", "Two lines:\nsecond line"]
PROMPT_FILES = {
    "p.jsonl": json.dumps({"prompt": TEXTS[0], "output_tokens": 7})
    + json.dumps({"text": TEXTS[1], "output_length": "9"}),
    "p.csv": CSV,
    "no-suffix": CSV,
    "p.tsv": CSV.replace('",', '"\t').replace("prompt,", "Text\t"),
    "titled.csv": "Export, May\n\n" + CSV.replace('",', '";').replace("t,o", "t ; O") + ";\n",
}


@pytest.mark.parametrize("name", PROMPT_FILES)
def test_a_file_of_prompts_gives_its_output_lengths(tiny, tmp_path, name):
    (tmp_path / name).write_text(PROMPT_FILES[name])
    workload = build(tiny(), prompts=tmp_path / name)
    assert workload.requests.input_lens.tolist() == [1 + len(text) for text in TEXTS]
    assert workload.requests.output_lens.tolist() == [7, 9] and not workload.requests.notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,question,type\n1,Why?,text\n2,How?,code\n", "no header that names a `prompt` column"),
        ("prompt,id\nHello, world,7\n", "line 2: the row has more fields"),
        ('prompt,id\n"a\nb",1\n"c,2\nd,3\n', "line 4: a quote is not closed"),
        ("prompt,id\n,7\n", "line 2: the prompt is empty"),
        ("prompt,output_len\na,many\n", "line 2: output_len must be a whole number"),
        ("prompt,output_len\n", "holds no prompts"),
    ],
)
def test_a_wrong_table_of_prompts_names_its_line(tiny, tmp_path, text, message):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        build(tiny(), prompts=tmp_path / "p.csv")


def test_a_prompts_unused_fields_are_reported(tiny, tmp_path):
    row = {"prompt_token_ids": [1], "n": 4, "max_tokens": 3, "tools": [], "image": None}
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    run = minivllm("bench", "--dry-run", "--model", tiny(), "--prompts", tmp_path / "p.jsonl")
    assert "Ignored the field(s) n, tools." in run.stdout
    overridden = build(prompts=tmp_path / "p.jsonl", output_len=5).requests
    assert overridden.output_lens.tolist() == [5] and "max_tokens" in overridden.notes[0]


@pytest.mark.parametrize(
    ("name", "text", "length"),
    [
        ("p.jsonl", '{"prompt": "a", "max_tokens": 4, "max_completion_tokens": null}', 4),
        ("p.jsonl", '{"prompt": "a", "max_completion_tokens": 4, "max_tokens": null}', 4),
        ("p.csv", "prompt;output_tokens\na;1.000\n", 1000),
        ("p.csv", 'prompt,output_tokens\na,"1,200"\n', 1200),
        ("p.tsv", "prompt\tmax_tokens\na\t1 200\n", 1200),
        ("p.csv", "prompt;max_tokens\na;12,0\n", 12),
        ("p.csv", "prompt;max_tokens;temperature\na;1.200;1.000\n", 1200),
    ],
)
def test_an_output_length_as_exports_write_it(tiny, tmp_path, name, text, length):
    (tmp_path / name).write_text(text)
    assert build(tiny(), prompts=tmp_path / name).requests.output_lens.tolist() == [length]


def test_prompts_that_lack_the_others_output_length_are_counted(tiny, tmp_path):
    (tmp_path / "p.csv").write_text("prompt,output_tokens\na,3\nb,\n")
    requests = build(tiny(), prompts=tmp_path / "p.csv").requests
    assert requests.output_lens.tolist() == [3, 128]
    assert requests.notes == ["1 prompt(s) have no output length, and get 128 tokens."]


def test_a_tables_switches_are_read_as_a_spreadsheet_writes_them():
    entries = parse_prompts("prompt,ignore_eos\ntrue,TRUE\nb,false\n", "p.csv")
    assert [entry.sampling["ignore_eos"] for entry in entries] == [True, False]
    assert entries[0].prompt == {"prompt": "true"}


def test_a_length_that_reads_two_ways_is_refused():
    with pytest.raises(ValueError, match="line 2: max_tokens '16,000' could be 16 or 16000"):
        parse_prompts("prompt;max_tokens\na;16,000\n", "p.csv")
