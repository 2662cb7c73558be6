"""Adapters behind the server, and `bench serve` among them."""

import json

import pytest
import transformers

from minivllm import EngineConfig, InputError, LoRARequest, SamplingParams
from minivllm.config.server_options import ServerOptions
from minivllm_bench.suites.serving.benchmark import run_serving
from minivllm_bench.suites.serving.options import ClientOptions
from minivllm_bench.suites.throughput import Benchmark
from minivllm_bench.workloads.options import WorkloadOptions
from minivllm_cli.vllm_flags import from_vllm
from support.adapters import save_adapter
from support.models import load
from support.servers import fetch, serving


@pytest.fixture(scope="module")
def paths(tiny, tmp_path_factory):
    paths = {name: tmp_path_factory.mktemp(name) for name in ("a", "b")}
    for seed, path in enumerate(paths.values()):
        save_adapter(transformers.AutoModelForCausalLM.from_pretrained(tiny()), path, seed)
    return paths


@pytest.fixture(scope="module")
def adapted(tiny, paths):
    modules = [f"a={paths['a']}", json.dumps({"name": "b", "path": str(paths["b"])})]
    with serving(tiny(), lora_modules=modules) as server:
        yield server


@pytest.mark.slow
def test_the_model_chooses_the_adapter(tiny, paths, adapted):
    listed = [(model.id, getattr(model, "parent", None)) for model in adapted.client.models.list()]
    assert listed == [("tiny", None), ("a", "tiny"), ("b", "tiny")]
    assert fetch(adapted.url + "/v1/completions", {"model": "c", "prompt": "Hi"})[0] == 404
    llm, params = load(tiny()), SamplingParams(temperature=0, max_tokens=8)
    messages, options = [{"role": "user", "content": "Hi"}], {"temperature": 0, "max_tokens": 8}
    texts = set()
    for name, _ in listed:
        request = LoRARequest(name, 1, paths[name]) if name in paths else None
        reply = adapted.client.completions.create(model=name, prompt="Hi", **options)
        [expected] = llm.generate("Hi", params, lora_request=request)
        assert (reply.model, reply.choices[0].text) == (name, expected.outputs[0].text)
        chat = adapted.client.chat.completions.create(model=name, messages=messages, **options)
        [expected] = llm.chat(messages, params, lora_request=request)
        assert (chat.model, chat.choices[0].message.content) == (name, expected.outputs[0].text)
        body = {"model": name, "temperature": 0}
        _, message = adapted.post("/v1/messages", body | {"messages": messages, "max_tokens": 8})
        assert (message["model"], message["content"][0]["text"]) == (name, expected.outputs[0].text)
        response = adapted.client.responses.create(**body, input="Hi", max_output_tokens=8)
        assert (response.model, response.output_text) == (name, expected.outputs[0].text)
        texts.add(reply.choices[0].text)
    assert len(texts) == 3
    adapted.assert_all_free()


@pytest.mark.slow
def test_bench_serve_takes_the_adapters_in_turn(adapted):
    runner, seen = adapted.engine.executor.runner, {}
    execute = runner.execute

    def spy(plan):
        seen.update({span.request_id: span.adapter for span in plan.spans})
        return execute(plan)

    def run(*names):
        workload = WorkloadOptions(input_len=4, output_len=2, num_prompts=6)
        client = ClientOptions(base_url=adapted.url, lora_modules=names)
        return run_serving(Benchmark(EngineConfig(), workload, 1), client, None, False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "execute", spy)
        assert run("a", "b", "tiny")["lora_modules"] == ["a", "b", "tiny"]
    used = list(seen.values())[-6:]
    assert [used.count(one) for one in (None, *adapted.server.service.adapters.values())] == [2] * 3
    with pytest.raises(InputError, match="'c'"):
        run("c")


def test_the_flag_takes_several_values_as_vllms_does():
    words = from_vllm(["serve", "--lora-modules", "a=x", "b=y", "model"])
    assert words == ["serve", "--lora-modules", "a=x", "--lora-modules", "b=y", "model"]
    assert from_vllm(["bench", "serve", "--lora-modules", "a", "b"]).count("--lora-modules") == 2


@pytest.mark.parametrize("modules", [["a"], ["=x"], ["a=x", "a=y"], ['{"name": "a"}']])
def test_malformed_modules_are_refused(modules):
    with pytest.raises(InputError, match="NAME=PATH"):
        ServerOptions(lora_modules=modules)
