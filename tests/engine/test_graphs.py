from dataclasses import replace

import pytest
import torch

from minivllm import LLM, SamplingParams
from minivllm.core.step import Span
from minivllm.runtime.graphs import CudaGraphs, bucket_sizes
from minivllm.runtime.inputs import InputBuffer
from minivllm.runtime.startup import capture_cuda_graphs
from support.models import load, random_prompt

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROMPTS = [random_prompt(3 + 5 * i, seed=i) for i in range(9)]
PARAMS = [SamplingParams(temperature=0, max_tokens=2 + i, ignore_eos=True) for i in range(9)]


def tokens(llm):
    return [output.outputs[0].token_ids for output in llm.generate(PROMPTS, PARAMS)]


def test_the_largest_bucket_is_max_num_seqs():
    assert bucket_sizes(12) == [1, 2, 4, 8, 12]
    assert bucket_sizes(1) == [1]


def test_replays_read_the_buffers_that_they_captured(tiny):
    """A replay here reruns the captured call on its old Batch, as a graph would."""
    llm, replayed = load(tiny(), max_num_seqs=12), []
    expected = tokens(llm)

    def capture(run):
        def replay():
            hidden = run()
            replayed.append(len(hidden))
            return hidden

        run()
        return replay

    capture_cuda_graphs(llm._engine.executor.runner, capture)
    assert tokens(llm) == expected
    assert replayed == [12, 8, 8, 8, 8, 4, 4, 2, 1]


def test_the_host_buffer_is_not_refilled_while_its_copy_is_in_flight():
    inputs, seen = InputBuffer(torch.device("cpu"), 4, 4, 1, 1), []

    class Copy:
        def record(self):
            seen.append(("copying", int(inputs._host[0])))

        def synchronize(self):
            seen.append(("waited", int(inputs._host[0])))

    inputs.load([Span(0, 0, (7,), ((0,),))])
    inputs._copy_done = Copy()
    inputs.load([Span(0, 0, (8,), ((0,),))])
    assert seen == [("waited", 7), ("copying", 8)]


@needs_gpu
def test_a_busy_gpu_still_gets_each_batch():
    inputs, busy = InputBuffer(torch.device("cuda"), 4, 4, 1, 1), torch.ones(8192, 8192).cuda()
    copies = []
    for token in range(5):
        busy @ busy
        copies.append(inputs.load([Span(0, 0, (token,), ((0,),))])[0].token_ids.clone())
    assert torch.cat(copies).tolist() == list(range(5))


@needs_gpu
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_cuda_graphs_give_the_tokens_of_eager_and_of_the_cpu(tiny, name):
    graphs = load(tiny(name), "triton", max_num_seqs=12)
    assert isinstance(graphs._engine.executor.runner.launcher, CudaGraphs)
    eager = load(tiny(name), "triton", enforce_eager=True)
    assert not isinstance(eager._engine.executor.runner.launcher, CudaGraphs)
    assert tokens(graphs) == tokens(eager) == tokens(load(tiny(name), "reference"))


@needs_gpu
def test_the_pool_follows_gpu_memory_utilization(tiny):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    llm = LLM(tiny(), gpu_memory_utilization=0.25, max_num_seqs=4)
    tokens(llm)
    share = (torch.cuda.memory_reserved() - before) / torch.cuda.mem_get_info()[1]
    assert llm.config.backend == "triton" and 0.15 < share <= 0.25


def test_cpu_graphs_give_the_bits_of_eager_steps(tiny):
    params = [replace(one, logprobs=3) for one in PARAMS]
    replayed, eager = (
        [
            one.outputs
            for one in load(tiny(), max_num_batched_tokens=16, **extra).generate(PROMPTS, params)
        ]
        for extra in ({}, {"enforce_eager": True})
    )
    assert replayed == eager


@pytest.mark.slow
def test_compiled_pieces_give_the_tokens_of_eager(tiny):
    backend = "triton" if torch.cuda.is_available() else "reference"
    torch._dynamo.utils.counters.clear()
    assert tokens(load(tiny(), backend, compile=True, max_num_seqs=12)) == tokens(
        load(tiny(), backend)
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] in range(1, 7)
    with pytest.raises(ValueError, match="cannot see into the C kernels"):
        load(tiny(), compile=True)
