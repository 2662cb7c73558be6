import sys

import pytest

from minivllm import EngineConfig
from minivllm.utils import host
from minivllm_bench.diagnostics.doctor.checks import run_checks
from support.commands import minivllm, record_of, small
from support.models import edited_copy, load


def sabotaged(folder, code):
    """The environment of a process whose worker runs this code first."""
    guarded = f"import sys\nif 'EngineChecks' in sys.orig_argv[-1]: exec({code!r})"
    (folder / "sitecustomize.py").write_text(guarded)
    return {"PYTHONPATH": ":".join([str(folder), *sys.path])}


@pytest.mark.service
def test_a_healthy_machine_and_the_pool_that_the_engine_would_make(tiny):
    record = record_of("doctor", *small(tiny()), "--kv-cache-memory", "100KiB")
    assert record["healthy"] and record["backend"]["name"] == "cpu"
    assert len(record["kernels"]) == 17 * 3 and all(row["passed"] for row in record["kernels"])
    config = load(tiny(), num_kv_blocks=None, kv_cache_memory="100KiB").config
    assert record["model"]["kv_tokens"] == config.num_kv_blocks * 16 == 256
    assert "less than one sequence of 512" in record["findings"][-1]["what"]
    predicted = record["model"]["predicted_memory"]
    assert 90 << 10 < predicted["parts"]["kv_pool"] <= 100 << 10
    assert predicted["peak_bytes"] > predicted["started_bytes"] > 100 << 20  # It has torch.


@pytest.mark.service
@pytest.mark.parametrize("num_stages", [1, 2])
def test_the_pool_is_the_engines_with_cache_groups_and_stages(tiny, num_stages):
    folder = tiny("gemma3")
    options = {"kv_cache_memory": "100KiB", "pipeline_parallel_size": num_stages, "threads": 1}
    record = run_checks(EngineConfig(model=folder, device="cpu", **options), with_model=True)
    with load(folder, num_kv_blocks=None, **options) as llm:
        assert record["model"]["kv_tokens"] == llm.config.num_kv_blocks * 16


@pytest.mark.service
@pytest.mark.parametrize(("backend", "warns"), [("cpu", True), ("reference", False)])
def test_a_forced_instruction_set_is_named_where_it_is_used(backend, warns):
    flags = ["--device", "cpu", "--backend", backend]
    record = record_of("doctor", *flags, MINIVLLM_CPU_ISA="portable")
    assert any("forces the portable" in finding["what"] for finding in record["findings"]) == warns


@pytest.mark.service
def test_a_model_that_does_not_fit(tiny, tmp_path):
    huge = edited_copy(tiny(), tmp_path, intermediate_size=10**7, num_hidden_layers=1000)
    run = minivllm("doctor", *small(huge), status=1)
    assert "does not fit" in run.stdout and "choose a smaller model" in run.stdout


BACKEND = "from minivllm_kernels.cpu.backend import CpuBackend as C\n"


@pytest.mark.service
@pytest.mark.parametrize(
    ("code", "what"),
    [
        (
            BACKEND + "f = C.attention\nC.attention = lambda *a: f(*a) * 1.01",
            "reference: attention, rope_cache.",  # The latter is read back through attention.
        ),
        (BACKEND + "import os\nC.sample = lambda *a: os._exit(9)", "kernels crashed"),
        ("sys.modules['minivllm_kernels.cpu._native'] = None", "C kernels were not built"),
        ("sys.modules['torch'] = None", "does not load"),
    ],
)
def test_what_is_broken_is_named_with_a_fix(tmp_path, code, what):
    record = record_of("doctor", "--device", "cpu", status=1, **sabotaged(tmp_path, code))
    [problem] = [finding for finding in record["findings"] if finding["severity"] == "problem"]
    assert what in problem["what"] and "install" in problem["fix"].lower()


@pytest.mark.parametrize(
    ("files", "limits"),
    [
        ({"cpu.max": "50000 100000", "memory.max": "1024"}, (0.5, 1024)),
        ({"cpu.max": "max 100000", "memory.max": "max"}, (None, None)),
        ({"memory/memory.limit_in_bytes": "9223372036854771712"}, (None, None)),
    ],
)
def test_container_limits(tmp_path, monkeypatch, files, limits):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    assert (host.container_cores(), host.container_memory()) == limits
