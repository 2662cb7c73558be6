import gzip
import json
import math

import pytest

from minivllm_bench.workloads import traces
from minivllm_bench.workloads.traces import read_trace
from support.commands import real_data

ROWS = [
    ("2024-01-31 23:59:58.5", 1024, 20),
    ("2024-01-31 23:59:59.0", 512, 1000),
    ("2024-02-01 00:00:01.5", 7, 3),
]
CLEAN = "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(f"{t},{i},{o}\n" for t, i, o in ROWS)
OBJECTS = [
    {"timestamp": ms, "input_length": i, "output_length": o}
    for ms, (_, i, o) in zip((0, 500, 3000), ROWS, strict=True)
]


@pytest.fixture
def read(tmp_path):
    def from_content(content):
        (tmp_path / "t").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(tmp_path / "t", lambda text: list(text.encode()))

    return from_content


def with_times(*times, name="TIMESTAMP"):
    rows = "".join(f'"{time}",{i},{o}\n' for time, (_, i, o) in zip(times, ROWS, strict=True))
    return f"{name},ContextTokens,GeneratedTokens\n{rows}"


SAME = {
    "clean": CLEAN,
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "European": CLEAN.replace(",", ";")
    .replace(".", ",")
    .replace("1024", "1.024")
    .replace("1000", "1.000"),
    "case and spaces": CLEAN.replace(",", " , ").replace("ContextT", "context t"),
    "title and empty rows": ("Café input, export\n\n" + CLEAN.replace("\n", "\n,,\n\n")).encode(
        "cp1252"
    ),
    "thousands": CLEAN.replace("1024", '"1,024"')
    .replace("1000", '"1,000"')
    .replace("512", "512.0"),
    "US dates": with_times(
        "1/31/2024 11:59:58.5 PM", "1/31/2024 11:59:59 PM", "2/1/2024 12:00:01.5 AM"
    ),
    "German dates": with_times(
        "31.01.2024 23:59:58,5", "31.01.2024 23:59:59", "01.02.2024 00:00:01,5"
    ),
    "named months": with_times(
        "Jan 31, 2024 23:59:58.5", "31-Jan-2024 23:59:59", "1 Feb 2024 0:00:01.5"
    ),
    "syslog": with_times("Feb 29 23:59:58.5", "Feb 29 23:59:59", "Mar  1 00:00:01.5"),
    "days of a month": with_times("01 23:59:58.5", "01 23:59:59", "02 00:00:01.5"),
    "a zone on one row": with_times(
        "2024-02-01 00:59:58.5+01:00", "2024-01-31 23:59:59", "2024-02-01 00:00:01.5"
    ),
    "zones": with_times(
        "2024-01-31T23:59:58.5Z", "2024/02/01 00:59:59 +01:00", "2024-02-01T00:00:01.5Z"
    ),
    "Unix ms": with_times(1706745598500, 1706745599000, 1706745601500),
    "spreadsheet days": with_times(*(45322 + s / 86400 for s in (0, 0.5, 3))),
    "named unit": with_times(10, 510, 3010, name="Time (ms)"),
    "compact dates": with_times("20240131235958.5", "20240131235959", "20240201000001.5"),
    "a plural name": with_times(1706745598500, 1706745599000, 1706745601500, name="timestamps"),
    "date and time apart": CLEAN.replace("TIMESTAMP", "Date,Time").replace(" ", ","),
    "a duration too": "time," + CLEAN.replace("\n2", "\n9,2"),
    "titled JSON Lines": "Export 3\n\n" + "\n".join(map(json.dumps, OBJECTS)),
    "fenced CSV": f"```csv\n{CLEAN}```",
    "fenced JSON Lines": "Here:\n~~~ json\n" + "\n".join(map(json.dumps, OBJECTS)) + "\n~~~\n",
    "Unix seconds under Mooncake's keys": json.dumps(
        [row | {"timestamp": 1706745598 + row["timestamp"] / 1000} for row in OBJECTS]
    ),
    "vLLM's results": json.dumps(
        {"input_lens": [1024, 512, 7], "output_lens": [20, 1000, 3], "start_times": [9, 9.5, 12]}
    ),
    "GuideLLM's names": CLEAN.replace("ContextTokens", "prompt_tokens_count"),
    "vLLM's names": CLEAN.replace("GeneratedTokens", "expected_output_len"),
    "JSON Lines": "\n\n".join(map(json.dumps, OBJECTS)),
    "JSON list": json.dumps(OBJECTS, indent=2).replace("1024", '"1,024"').replace("512", "512.0"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, name):
    trace = read(SAME[name])
    assert (trace.input_lens.tolist(), trace.output_lens.tolist()) == (
        [1024, 512, 7],
        [20, 1000, 3],
    )
    assert trace.arrivals == pytest.approx([0, 0.5, 3], abs=1e-5), trace.why_no_arrivals
    assert trace.notes == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n", r"line 1: no input length among the names \(a, b\)"),
        ("input_len\n5\n6\n", r"line 1: no output length among the names \(input_len\)"),
        ("Title\nResponse tokens\n5\n", r"line 2: no input length .*\(Response tokens\)"),
        ("Title\na,b\n1,2\n", r"line 2: no input length"),
        ("5\n6\n", "line 1: no input length"),
        ("in,out,hash_ids\n9,1,1 2 3\n90,1,1 2\n", "Give --trace-block-size"),
        ("time,in,out\n0,1,1\n1,2,2\n2,3,3\nSumme,6,6\n", "line 5: this is the sum"),
        ("input_len,output_len\n", "a header and no requests"),
        ("input_len,prompt_tokens,output_len\n1,2,3\n", "both 'input_len' and 'prompt_tokens'"),
        (CLEAN.replace("512", "many"), "line 3: ContextTokens 'many' is not a whole number"),
        (CLEAN.replace("512", "-5"), "line 3: ContextTokens '-5'"),
        (CLEAN.replace("512", "1.024"), "line 3: ContextTokens '1.024' is not a whole"),
        (CLEAN.replace("512", "9" * 30), "line 3: .* from 0 to 1,000,000,000"),
        (CLEAN.replace("512", "0"), "line 3: the input length is 0"),
        (CLEAN.replace("512", ""), "line 3: ContextTokens is missing"),
        (CLEAN.replace("1024", "1,024"), "line 2: the row has more fields than the header's 3"),
        ('in,out,note\n1,2,"oops\n3,4,x\n', "line 2: a quote is opened"),
        ('in\tout\tnote\n1\t2\t"To be\n3\t4\t5" disk\n5\t6\tx\n', "line 2: a quote is opened"),
        ("in,out,note\n1,024,50,\n", "line 2: the row has more fields"),
        ("in, out, note\n1,024, 50, \n", "line 2: the row has more fields"),
        ("in,out\n512,1\n1.000,2\n", "line 3: in '1.000' could be 1 or 1000"),
        (CLEAN + ",1543,1023\n", "line 5: this is the sum"),
        ('{"input_lens": [1], "output_lens": [1]}\n' * 2, "several results"),
        ("in,out\n1,2\n#DIV/0!,3\n", "line 3: in '#DIV/0!' is not"),
        ("in;out\n1.000;5\n", "line 2: in '1.000' could be 1 or 1000"),
        ('{"isl": 1, "osl": 2}\n{"isl": true, "osl": 2}', "line 2: isl True"),
        ('{"isl": 1, "osl": 2}\n\n{"isl": 1}', "line 3: osl is missing"),
        ('{"isl": 1, "osl": 2}\n{"isl": 1, "os\n', "line 2: not valid JSON"),
        (gzip.compress(CLEAN.encode())[:-9], "truncated or damaged gzip"),
        (b"PK\x03\x04...", "workbook"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_wrong_file_is_named_with_its_line_and_cause(read, tmp_path, content, message):
    with pytest.raises(ValueError, match=message) as error:
        read(content)
    assert str(error.value).startswith(str(tmp_path / "t"))


def test_dates_that_read_two_ways_are_not_guessed(read):
    trace = read(with_times("01/02/2024 23:59", "01/02/2024 23:59", "02/02/2024 00:00"))
    assert trace.arrivals is None and "line 4" in trace.why_no_arrivals
    assert "the day or the month first" in trace.why_no_arrivals
    same_day = read(with_times("01/02/2024 10:00", "01/02/2024 10:01", "01/02/2024 10:02"))
    assert same_day.arrivals.tolist() == [0, 60, 120]


@pytest.mark.parametrize(
    "times",
    [
        ("Thu 01/02/2024 23:59", "Thu 01/02/2024 23:59", "Fri 02/02/2024 00:00"),
        ("01/02 23:59", "01/02 23:59", "02/02 00:00"),
    ],
)
def test_a_weekday_or_a_missing_year_does_not_make_the_month_come_first(read, times):
    assert "the day or the month first" in read(with_times(*times)).why_no_arrivals


def test_line_numbers_count_blank_lines_and_breaks_inside_quotes(read):
    with pytest.raises(ValueError, match="line 7: out 'x'"):
        read('Title\nin,out,note\n1,2,"two\nlines"\n\n3,4\n5,x,\n')


def test_short_rows_and_blank_lines_of_any_number(read):
    for count in range(1, 130, 3):
        assert len(read("in,out\n1,2,,,,,,,\n" + "\n" * count + "30,4000\n")) == 2


def test_no_row_is_dropped_in_silence(read):
    trace = read(
        "Timestamp,Session ID,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,a,GPT-4,10,2,12,API log\n7,b,GPT-4,30,0,30,API log\n# paused\n"
        "9,c,GPT-4,20,4,24,API log\nTotal,,,60,6,66,\n"
    )
    assert (trace.format, trace.input_lens.tolist(), trace.arrivals.tolist()) == (
        "BurstGPT",
        [10, 20],
        [0, 4],
    )
    assert "Left out 2 line(s)" in trace.notes[0] and "line 4" in trace.notes[0]
    assert "Left out 1 failed" in trace.notes[1] and "line 3" in trace.notes[1]


def test_a_commented_row_and_late_hash_ids(read):
    assert read(CLEAN.replace("\n2024-02", "\n#2024-02")).input_lens.tolist() == [1024, 512]
    trace = read(json.dumps([OBJECTS[0], OBJECTS[1] | {"hash_ids": [4.0, "5"]}]))
    assert trace.prefix_ids == [[], [4, 5]]


def test_sharegpt_takes_the_first_answered_question(read):
    def chat(*turns):
        return {"id": "x", "conversations": [{"from": who, "value": text} for who, text in turns]}

    chats = [
        chat(("human", "ab"), ("gpt", "cde"), ("human", "more")),
        chat(("human", "alone")),
        chat(("gpt", "hello"), ("human", "f"), ("gpt", "gh")),
    ]
    trace = read(json.dumps(chats))
    assert (trace.prompts, trace.output_lens.tolist()) == ([[97, 98], [102]], [3, 2])
    assert trace.notes == [
        "Left out 1 conversation(s) with no answered question (item 2).",
        "Left out 2 message(s) outside any answered turn (first: item 1).",
    ]
    assert read(json.dumps(chats[0] | {"image": "a.png"})).notes[-1].endswith("field(s) image.")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_past_the_limit_is_refused(read, monkeypatch, pack):
    monkeypatch.setattr(traces, "MAX_TRACE_BYTES", 1024)
    with pytest.raises(ValueError, match=r"larger than the limit of 1\.0 KiB"):
        read(pack((CLEAN * 100).encode()))


@pytest.mark.parametrize(
    ("name", "format", "totals"),
    [
        ("AzureLLMInferenceTrace_conv.csv", "Azure", [19366, 22361870, 4088665, 1020, 129, 14050]),
        (
            "mooncake_conversation_trace.jsonl",
            "Mooncake",
            [12031, 144793823, 4122048, 6909, 350, 126195],
        ),
    ],
)
def test_real_traces(name, format, totals):
    trace = read_trace(real_data("traces") / name, None)
    assert (trace.format, list(trace.summary().values())[:6], trace.notes) == (format, totals, [])
    if format == "Azure":
        assert trace.summary()["span_seconds"] == pytest.approx(3501.7, abs=0.05)


@pytest.mark.parametrize("times", [range(4), [f"10:0{minute}" for minute in range(4)]])
def test_a_row_with_a_time_of_its_own_is_no_total(read, times):
    rows = [f"{time},{n},{n // 10}" for time, n in zip(times, (100, 200, 300, 600), strict=True)]
    assert read("\n".join(["time,in,out", *rows])).input_lens.tolist() == [100, 200, 300, 600]


@pytest.mark.parametrize("rounding", [math.ceil, math.floor])
@pytest.mark.parametrize("size", [1, 16, 24, 64, 512, 1024])
def test_tokens_per_id_come_from_the_lengths(read, size, rounding):
    lengths = [size * 3, size * 7 + 1, size * 2 - 1, size * 40 + size // 2]
    rows = [{"isl": n, "osl": 1, "hash_ids": list(range(rounding(n / size)))} for n in lengths]
    assert read(json.dumps(rows)).prefix_block == size


def test_ids_that_cover_only_the_start_are_mooncakes_and_that_is_said(read):
    trace = read(json.dumps([{"isl": n, "osl": 1, "hash_ids": [7]} for n in (600, 9000)]))
    assert trace.prefix_block == 512 and "as 512 tokens" in trace.notes[0]


def test_fields_that_are_not_used_are_reported(read):
    turns = [{"timestamp": 0}, {"delay": 500}]
    rows = [{"session_id": "a", "input_length": 10, "output_length": 2} | turn for turn in turns]
    assert read("\n".join(map(json.dumps, rows))).notes == [
        "Ignored the field(s) session_id, delay.",
        "Sessions are not replayed: each row is a request of its own.",
        "Left out the history of 1 turn(s); --turns all sends it.",
    ]
    trace = read("prompt_len,expected_output_len,output_len,n,\n5,9,3,4,\n")
    assert trace.output_lens.tolist() == [3]
    assert trace.notes == ["Ignored the field(s) expected_output_len, n."]


def test_a_second_column_of_times_is_reported(read):
    trace = read("timestamp,arrival_time,isl,osl\n0,0,5,1\n2,7,5,1\n")
    assert trace.notes == ["Ignored the field(s) arrival_time."]


def with_ids(header, ids):
    rows = zip(ids.split(","), (100, 200, 300, 600), strict=True)
    return f"{header},input_len,output_len\n" + "".join(f"{id},{n},{n}\n" for id, n in rows)


@pytest.mark.parametrize("header", ["id", "Request ID", "requestId", ""])
@pytest.mark.parametrize(
    "ids", ["1,2,3,4", "0,1,2,3", "17,5,80,41", "r-8,r-9,r-10,r-11", "w,x,y,z"]
)
def test_a_row_with_an_id_like_the_others_is_no_total(read, header, ids):
    assert read(with_ids(header, ids)).input_lens.tolist() == [100, 200, 300, 600]


@pytest.mark.parametrize(
    ("header", "cells"),
    [("id", "1,2,3,"), ("id", "1,2,3,6"), ("id", "1,2,3,Summe"), ("ms", "7,9,2,6")],
)
def test_a_total_has_no_id_like_the_others(read, header, cells):
    with pytest.raises(ValueError, match="line 5: this is the sum"):
        read(with_ids(header, cells))


def test_prose_around_fenced_json_is_passed_over_and_no_request_is(read):
    row = '{"input_len": %d, "output_len": 1}\n'
    text = f"# Trace\n```json\n{row % 1}```\nAnd 1 more:\n```\n{row % 2}```\n{row % 3}Good luck!"
    assert read(text).input_lens.tolist() == [1, 2, 3]
