import pytest

from support.fakes import drain, fake_engine, output, solo_output, submit


def computed(engine):
    return sum(len(span.tokens) for plan in engine.executor.plans for span in plan.spans)


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(("swap", "recomputed"), [(100, 0), (2, 8), (0, 16)])
def test_swap_spares_a_preempted_request_what_it_has_room_for(caching, swap, recomputed):
    engine = fake_engine(blocks=8, budget=100, caching=caching, swap=swap)
    requests = [submit(engine, [token] * 12, 20) for token in (1, 2)]
    drain(engine)
    assert [output(one) for one in requests] == [solo_output([t] * 12, 20) for t in (1, 2)]
    assert engine.scheduler.stats.preemptions == 1
    assert computed(engine) == 2 * 31 + recomputed


@pytest.mark.parametrize(("caching", "cached"), [(True, 12), (False, 0)])
def test_an_evicted_prefix_comes_back_from_swap(caching, cached):
    engine = fake_engine(blocks=4, caching=caching, swap=8)
    for token in (1, 2, 1):
        request = submit(engine, [token] * 13, 2)
        drain(engine)
    assert (request.num_cached_tokens, output(request)) == (cached, solo_output([1] * 13, 2))


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(("length", "blocks"), [(42, 10 + 4), (40, 9 + 4 + 4), (41, 10 + 4)])
def test_forks_share_the_prompt_and_copy_only_the_block_they_write(caching, length, blocks):
    engine = fake_engine(caching=caching)
    first = submit(engine, [1] * length, 3, n=4, seed=0)
    family = [first, *first.forks]
    drain(engine)
    assert [output(one) for one in family] == [solo_output([1] * length, 3, i) for i in range(4)]
    assert engine.scheduler.stats.peak_blocks <= blocks
    assert computed(engine) == length + 3 + 4 * 2


def test_forks_outlive_an_aborted_parent_and_outnumber_the_slots():
    engine = fake_engine(seqs=2, budget=4)
    first = submit(engine, [1] * 10, 2, n=5, seed=0)
    forks = first.forks[:]
    engine.step()
    engine.abort(first)
    engine.abort(forks[0])
    drain(engine)
    assert [output(one) for one in forks] == [[], *(solo_output([1] * 10, 2, i) for i in (2, 3, 4))]
