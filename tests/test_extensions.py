"""The example extension, installed by pip into a folder of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from minivllm import LLM, EngineConfig, SamplingParams
from minivllm_bench.diagnostics.doctor.checks import run_checks
from minivllm_bench.diagnostics.verify.comparison import verify
from minivllm_bench.diagnostics.verify.options import VerifyOptions
from minivllm_bench.suites import kernel_cases
from minivllm_bench.suites.kernels import run_kernels
from support.models import TINY, VOCAB, assert_logprobs_match, load, random_prompt, save_random

EXAMPLE = Path(__file__).parents[1] / "examples" / "tiled_attention"

pytestmark = pytest.mark.xdist_group("extensions")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("extension")
    flags = [
        "--quiet",
        "--no-deps",
        "--target",
        root / "site",
        shutil.copytree(EXAMPLE, root / "source"),
    ]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags], check=True)
    return root / "site"


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")


def test_with_nothing_installed_the_names_are_refused():
    with pytest.raises(ValueError, match="or an installed extension, not 'tiled'"):
        EngineConfig(backend="tiled")


@pytest.mark.network
def test_the_kernel_runs_and_shows_in_the_tools(installed, tiny, monkeypatch):
    config = EngineConfig(model=str(tiny("gemma3")), backend="tiled", device="cpu", threads=1)
    record = verify(config, VerifyOptions(max_tokens=300))  # Three tiles, and a window.
    assert record["outcome"] == "passed" and record["setting"].startswith(
        "tiled back end (tiles of"
    )
    monkeypatch.setattr(kernel_cases, "CONTEXTS", [200])
    monkeypatch.setattr("minivllm_bench.suites.kernels.MAX_COPIES", 1)
    timed = run_kernels(config, [1], 1)
    assert timed["backend"] == "tiled" and "decode attention" in [
        row["operation"] for row in timed["kernels"]
    ]


@pytest.mark.network
def test_doctor_checks_it_and_names_a_broken_one(installed, tmp_path, monkeypatch):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[minivllm.policies]\nbad = absent_module:Policy\nplain = os:getcwd\n"
        "[minivllm.families]\nllama = os:getcwd\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    record = run_checks(EngineConfig(backend="tiled", device="cpu"), with_model=False)
    states = {row["name"]: bool(row["error"]) for row in record["extensions"]}
    sound, broken = ["tiled", "seed_oss", "short-prompts"], ["bad", "plain", "llama"]
    assert states == dict.fromkeys(sound, False) | dict.fromkeys(broken, True)
    assert all(check["passed"] for check in record["kernels"]) and not record["healthy"]


@pytest.mark.network
def test_the_family_matches_transformers(installed, tmp_path):
    config = transformers.AutoConfig.for_model(
        "seed_oss", vocab_size=VOCAB, head_dim=16, **TINY["llama"][1]
    )
    save_random(transformers.AutoModelForCausalLM, config, tmp_path)
    assert_logprobs_match(load(tmp_path), tmp_path)


@pytest.mark.network
def test_the_policy_orders_requests(installed, tiny):
    llm = LLM(tiny(), scheduling_policy="short-prompts", max_num_seqs=1)
    chunks = llm.stream(
        [random_prompt(length) for length in (9, 2, 5)], SamplingParams(max_tokens=1)
    )
    assert [chunk.index for chunk in chunks] == [1, 2, 0]
