"""The GPU check's own logic, on a CPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.commands import eventually, minivllm
from support.models import edited_copy

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(BENCHMARKS)
    import check_gpu
    import check_gpu_plan
    import check_gpu_tests
    from check_gpu_plan import Part

ATTENTION = [("prefill attention", 1.3), ("prefill attention", 1.0), ("decode attention", 0.5)]
RECORDS = {
    "one-stream": {"limits": {"decode": {"share": 0.86}}, "mean_tpot_ms": 6.0},
    "int4": {"mean_tpot_ms": 2.5},
    "kernels": {"kernels": [{"operation": name, "speedup": x} for name, x in ATTENTION]},
    "mixed": {"baselines": [{"speedup": {"output_throughput": {"value": 7.0}}}]},
}


def shell(name, script, seconds=30, **needs):
    return Part(name, seconds, ("sh", "-c", script), **needs)


def rows(folder):
    lines = (folder / "summary.txt").read_text().splitlines()[1:]
    return {name: rest for name, *rest in (re.split(" {2,}", line) for line in lines)}


def run(plan, folder, gpus=1):
    return check_gpu.Check(plan, folder, gpus).run(dict(os.environ)), rows(folder)


def writing(folder, records):
    paths = {name: folder / f"{name}.json" for name in records}
    return [
        [shell(name, f"echo '{json.dumps(records[name])}' > {path}", record=path)]
        for name, path in paths.items()
    ]


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def plan(tmp_path):
    return check_gpu_plan.stages("shape", tmp_path)


def test_the_limits_fit_in_ten_minutes_and_the_records_are_timed_alone(plan):
    limits = [max(part.seconds for part in stage) for stage in plan]
    assert check_gpu_plan.PROBE_SECONDS + sum(limits) == 570
    assert all(len(stage) == 1 for stage in plan if any(part.record for part in stage))


def test_every_part_is_documented_and_names_real_tests_and_flags(plan):
    page, own = (BENCHMARKS.parent / "docs/gpu.md").read_text(), []
    for part in (part for stage in plan for part in stage):
        assert f"`{part.name}`" in page
        _, _, module, *words = part.command
        if module == "minivllm_cli":
            minivllm(*words, "--help")  # An unknown flag is refused before the help is shown.
        elif "benchmarks/check_gpu_tests.py" in words:
            names = [name for name in vars(check_gpu_tests) if words[-1] in name]
            assert names
            own += names
        else:
            assert (BENCHMARKS.parent / words[words.index("-k") - 1]).exists()
    assert sorted(own) == sorted(name for name in vars(check_gpu_tests) if name[:5] == "test_")


def test_it_goes_on_after_a_failure_a_hang_and_a_skip(tmp_path, capsys):
    status, table = run(
        [
            [shell("broken", "echo the cause; exit 3")],
            [shell("hung", f"sleep 60 & echo $! > {tmp_path}/pid; wait", seconds=0.5)],
            [shell("lacking", "false", gpus=2, packages=["json", "no_such"], programs=["no-such"])],
            # Each ends only if the other runs at the same time.
            [
                shell(a, f"touch {tmp_path}/{a}; until [ -e {tmp_path}/{b} ]; do sleep 0.01; done")
                for a, b in ("ab", "ba")
            ],
        ],
        tmp_path,
    )
    assert status == 1
    assert table["broken"][0] == "FAILED" and "status 3" in table["broken"][1]
    assert table["hung"] == ["FAILED", "past its limit of 0.5 s"]
    assert table["lacking"] == ["skipped", "needs 2 GPU(s), no_such, no-such"]
    assert table["a"][0] == table["b"][0] == "passed"
    eventually(lambda: gone(int((tmp_path / "pid").read_text())))
    assert "\nthe cause\n" in (tmp_path / "check.log").read_text()
    assert (tmp_path / "summary.txt").read_text() in capsys.readouterr().out


def test_a_skip_fails_nothing_unless_nothing_ran(tmp_path):
    skipped = shell("two", "false", gpus=2)
    assert run([[skipped, shell("one", "true")]], tmp_path)[0] == 0
    assert run([[skipped]], tmp_path)[0] == 1


def test_an_interrupted_check_stops_its_parts_and_keeps_its_table(tmp_path):
    stop = f"echo $$ > {tmp_path}/pid; sleep 0.1; kill -INT {os.getpid()}; sleep 60"
    plan = [[shell("first", "true")], [shell("second", stop)], [shell("third", "true")]]
    status, table = run(plan, tmp_path)
    assert status == 1 and table["first"][0] == "passed"
    assert [table[name][1] for name in ("second", "third")] == ["interrupted", "did not finish"]
    eventually(lambda: gone(int((tmp_path / "pid").read_text())))


def test_the_figures_are_judged(tmp_path):
    status, table = run(writing(tmp_path, RECORDS), tmp_path)
    assert status == 0
    assert [detail for _, detail in list(table.values())[4:]] == [
        "86.0%; minimum 85.0%",
        "1.00x; minimum 1.00x",
        "2.40x; minimum 2.00x",
        "7.00x; minimum 5.00x",
    ]
    slow = writing(tmp_path, RECORDS | {"int4": {"mean_tpot_ms": 4.0}})
    status, table = run(slow, tmp_path)
    assert (status, table["int4 decode, against 16-bit"]) == (1, ["FAILED", "1.50x; minimum 2.00x"])
    assert run(slow, tmp_path, gpus=0)[0] == 0


def test_prompt_attention_is_read_from_a_real_record(tmp_path):
    source, path = BENCHMARKS.parent / "tests/release/1/records/bench.kernels.json", tmp_path / "k"
    _, table = run([[Part("kernels", 30, ("cp", str(source), str(path)), record=path)]], tmp_path)
    assert re.fullmatch(r"\d+\.\d\dx; minimum 1.00x", table["Prompt attention, against torch"][1])


@pytest.mark.parametrize(("script", "outcome"), [("false", "skipped"), ("true", "FAILED")])
def test_an_earlier_runs_record_gives_no_figure(tmp_path, script, outcome):
    (path := tmp_path / "old.json").write_text(json.dumps(RECORDS["one-stream"]))
    status, table = run([[shell("one-stream", script, record=path)]], tmp_path)
    assert (status, table["Decode, share of bandwidth"][0]) == (1, outcome)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--only int4,nope", "no part 'nope'"),
        ("--time-scale nan", "--time-scale"),
        ("--model /dev/null", "no config.json"),
        ("/dev/null/results --device cpu", "can be written"),
        ("", "sees no GPU"),
    ],
)
def test_what_cannot_start_is_refused(monkeypatch, capsys, words, message):
    monkeypatch.setattr(check_gpu, "COUNT_GPUS", "print(0)")
    with pytest.raises(SystemExit, match="2"):
        check_gpu.main(words.split())
    assert message in capsys.readouterr().err


def test_a_python_with_no_packages_is_told_what_it_lacks():
    command = [sys.executable, "-S", "-E", BENCHMARKS / "check_gpu.py"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 2 and "pydantic" in ended.stderr


@pytest.mark.slow
def test_the_launcher_measures_a_tiny_model_from_any_folder(tiny, tmp_path):
    edited_copy(tiny("llama-64"), tmp_path / "model", max_position_embeddings=1024)
    words = ["my results", "--device=cpu", "--model=model", "--only=one-stream", "--time-scale=9"]
    environment = os.environ | {"PYTHON": sys.executable}
    subprocess.run([BENCHMARKS / "check_gpu.sh", *words], cwd=tmp_path, env=environment, check=True)
    record = json.loads((tmp_path / "my results/gpu-one-stream.json").read_text())
    share = f"{record['limits']['decode']['share']:.1%}, not judged on a CPU"
    assert rows(tmp_path / "my results")["Decode, share of bandwidth"][1] == share


@pytest.mark.slow
def test_the_quick_tests_of_features_pass_in_plain_torch(tiny, tmp_path):
    check_gpu_tests.test_families(tiny, "llama")
    check_gpu_tests.test_quantised(tiny, "quantization", "int4", 1e-3)
    check_gpu_tests.test_images(tmp_path)
    check_gpu_tests.test_engine_swaps(tiny)
    check_gpu_tests.test_engine_forks(tiny)
    check_gpu_tests.test_engine_speculates(tiny, "ngram")
    check_gpu_tests.test_engine_copies_blocks_as_a_store_does(tiny)
