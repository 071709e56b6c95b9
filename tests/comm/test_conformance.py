"""One suite for all transports. Every rank can work out the others' tensors from a seed."""

import functools
import itertools
import traceback

import pytest
import torch

import meshwright as mw
from meshwright.comm import job
from meshwright.comm.objects import all_gather_object, broadcast_object
from meshwright.comm.trace import Label
from tests.comm import strict

OPS = {
    "sum": lambda stack: stack.sum(0),
    "avg": lambda stack: stack.mean(0),
    "max": lambda stack: stack.amax(0),
    "min": lambda stack: stack.amin(0),
    "prod": lambda stack: stack.prod(0),
    "all": lambda stack: stack.all(0),
    "any": lambda stack: stack.any(0),
}
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
WHOLE = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
EIGHT_BITS = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def values(rank, shape, dtype=torch.float32):
    """Small whole numbers, so that every dtype gives exact results."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-2, 4, shape, generator=generator).to(dtype)


def everyones(shape, dtype=torch.float32):
    return [values(rank, shape, dtype) for rank in range(mw.world_size())]


def chunk(tensor, dim, index, count=None):
    blocks = tensor.chunk(count or mw.world_size(), dim)
    return blocks[index] if index < len(blocks) else tensor.narrow(dim, 0, 0)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


@case
def every_op_and_dtype():
    for (op, oracle), dtype in itertools.product(OPS.items(), [*FLOATS, *WHOLE, torch.complex64]):
        inputs = everyones((5, 3), dtype)
        mine = inputs[mw.rank()].clone()
        if (op == "avg" and dtype in WHOLE) or (op in ("max", "min") and dtype.is_complex):
            with pytest.raises(ValueError, match=f"{op}.*{dtype}"):
                mw.all_reduce(mine, op)
            continue
        expected = oracle(torch.stack(inputs)).to(dtype)
        torch.testing.assert_close(mw.all_reduce(mine, op), expected)
        torch.testing.assert_close(mw.reduce_scatter(mine, op), chunk(expected, 0, mw.rank()))
        same(mine, inputs[mw.rank()])


@case
def every_dtype_moves():
    for dtype in [*FLOATS, *WHOLE, torch.complex128, *EIGHT_BITS, torch.uint16]:
        inputs = [x.abs().to(dtype) for x in everyones((5, 3))]
        same(mw.all_gather(inputs[mw.rank()], 1), torch.cat(inputs, 1))
        same(mw.broadcast(inputs[mw.rank()], 1), inputs[1])


@case
def the_documented_reduce_scatter():
    n = mw.world_size()
    mine = torch.full((n, 1, 3, 3), 0.01 * (mw.rank() + 1))
    product = torch.arange(1, n + 1).prod().item() * 0.01**n
    totals = {"sum": 0.01 * n * (n + 1) / 2, "max": 0.01 * n, "min": 0.01, "prod": product}
    for op, total in totals.items():
        expected = torch.full((1, 1, 3, 3), total)
        torch.testing.assert_close(mw.reduce_scatter(mine, op), expected, atol=0, rtol=1e-5)


@case
def any_dim_any_strides_even_or_not():
    me = mw.rank()
    for shape, arrange in itertools.product(
        [(6, 12, 6), (5, 1, 7), (0, 4, 2), (1, 1, 1)], [torch.clone, transposed]
    ):
        inputs = everyones(shape)
        mine = arrange(inputs[me])
        same(mw.all_reduce(mine), sum(inputs))
        same(mw.broadcast(mine, src=1), inputs[1])
        for dim in (0, 1, -1):
            same(mw.all_gather(mine, dim), torch.cat(inputs, dim))
            same(mw.reduce_scatter(mine, dim=dim), chunk(sum(inputs), dim, me))
            for concat in (0, 2):
                expected = torch.cat([chunk(x, dim, me) for x in inputs], concat)
                same(mw.all_to_all(mine, dim, concat), expected)


@case
def strides_may_differ():
    me, count = mw.rank(), mw.world_size()
    inputs = [values(rank, (12, 40_000)) for rank in range(count)]
    mine = inputs[me].t().contiguous().t() if me else inputs[me]
    same(mw.all_gather(mine), torch.cat(inputs))
    same(mw.all_reduce(mine), sum(inputs))
    same(mw.reduce_scatter(mine), chunk(sum(inputs), 0, me))
    same(mw.all_to_all(mine, 0, 0), torch.cat([chunk(x, 0, me) for x in inputs]))


@case
def gathered_dims_may_differ():
    me = mw.rank()
    for lengths in ([2, 1, 3, 2], [0, 5, 0, 1], [300_000, 0, 7, 1]):
        inputs = [values(r, (3, lengths[r])) for r in range(mw.world_size())]
        whole = torch.cat(inputs, 1)
        same(mw.all_gather(inputs[me], 1), whole)
        same(mw.all_gather(inputs[me].t(), out=torch.empty(whole.t().shape)), whole.t())
        for split in (0, 1):
            expected = torch.cat([chunk(x, split, me) for x in inputs], 1)
            same(mw.all_to_all(inputs[me], split, 1), expected)


@case
def tensors_larger_than_any_buffer():
    me = mw.rank()
    inputs = everyones((7, 301, 211))
    total = sum(inputs)
    for mine in (inputs[me], transposed(inputs[me])):
        same(mw.all_reduce(mine), total)
        same(mw.all_reduce(mine, "max", out=transposed(total)), torch.stack(inputs).amax(0))
        same(mw.broadcast(mine, 1), inputs[1])
        for dim in (0, 2):
            same(mw.all_gather(mine, dim), torch.cat(inputs, dim))
            same(mw.reduce_scatter(mine, dim=dim), chunk(total, dim, me))
            same(mw.all_to_all(mine, dim, 0), torch.cat([chunk(x, dim, me) for x in inputs]))


@case
def odd_views_and_values():
    n = mw.world_size()
    same(mw.all_reduce(torch.tensor(2.0)), torch.tensor(2.0 * n))
    same(mw.broadcast(torch.tensor(mw.rank()), 1), torch.tensor(1))
    same(mw.all_gather(torch.ones(1, 1).expand(2, 3)), torch.ones(2 * n, 3))
    same(mw.all_gather(torch.tensor([1j]).conj()), torch.tensor([-1j] * n))
    same(mw.all_gather(torch.tensor([1j]).conj().imag), torch.tensor([-1.0] * n))
    same(mw.all_reduce(torch.full((2,), 6e4).half(), "avg"), torch.full((2,), 6e4).half())
    nans = torch.arange(n).eq(mw.rank()).float().log().mul(0)  # 0 at this rank, NaN elsewhere.
    assert mw.all_reduce(nans, "max").isnan().all()
    with torch.inference_mode():
        same(mw.all_reduce(torch.ones(9, 2).t()), torch.full((2, 9), float(n)))
    same(mw.all_reduce(torch.ones(9, 2).t()), torch.full((2, 9), float(n)))


@case
def a_strided_view_in_place_leaves_the_rest_alone():
    inputs = everyones((4, 3))
    x = inputs[mw.rank()].clone()
    column = x[:, 0]
    assert mw.all_reduce(column, out=column) is column
    same(x[:, 0], sum(inputs)[:, 0])
    same(x[:, 1:], inputs[mw.rank()][:, 1:])


@case
def out_may_overlap_the_input():
    me, n = mw.rank(), mw.world_size()
    inputs = everyones((n, n))
    x = inputs[me].clone()
    same(mw.all_to_all(x, 0, 0, out=x), torch.stack([each[me] for each in inputs]))
    x = inputs[me].clone()
    same(mw.all_gather(x[me : me + 1], out=x), torch.stack([inputs[r][r] for r in range(n)]))
    x = inputs[me].clone()
    same(mw.all_reduce(x, out=x.t()), sum(inputs))


@case
def a_wrong_out_fails_on_its_own_rank_only():
    if mw.rank() == 0:
        with pytest.raises(ValueError, match=r"out must have shape \(3,\)"):
            mw.all_reduce(torch.ones(3), out=torch.empty(4))
    else:
        assert mw.all_reduce(torch.ones(3))[0] == mw.world_size()


@case
def groups_in_any_order():
    me = mw.rank()
    everyone = list(range(mw.world_size()))
    for ranks in (everyone[::-1], [everyone[-1], 0], [1]):
        if me in ranks:
            group = mw.Mesh.from_ranks(ranks, ["x"])
            inputs = [values(r, (5, 2)) for r in ranks]
            mine, index = values(me, (5, 2)), ranks.index(me)
            same(mw.all_gather(mine, group=group), torch.cat(inputs))
            same(mw.reduce_scatter(mine, group=group), chunk(sum(inputs), 0, index, len(ranks)))
            same(mw.broadcast(mine, ranks[-1], group=group), inputs[-1])
            same(mw.all_reduce(mine, "any", group=group), torch.stack(inputs).any(0).float())
            expected = torch.cat([chunk(x, 0, index, len(ranks)) for x in inputs], 1)
            same(mw.all_to_all(mine, 0, 1, group=group), expected)
            mw.barrier(group=group)


@case
def handles_may_be_waited_for_in_any_order():
    inputs = everyones((6, 2))
    mine = inputs[mw.rank()]
    calls = [mw.all_reduce, mw.all_gather, mw.reduce_scatter, mw.broadcast]
    handles = [call(mine, async_op=True) for call in calls]
    expected = [sum(inputs), torch.cat(inputs), chunk(sum(inputs), 0, mw.rank()), inputs[0]]
    for index in (0, 1, 2, 3) if mw.rank() else (3, 2, 1, 0):
        same(handles[index].wait(), expected[index])
        assert handles[index].wait() is handles[index].wait()
    assert mw.barrier(async_op=True).wait() is None


@case
def replicas_get_the_same_bits_every_time():
    for size, dtype in itertools.product([100, 100_000], [torch.float32, torch.bfloat16]):
        mine = torch.randn(size, generator=torch.Generator().manual_seed(mw.rank())).to(dtype)
        first = mw.all_reduce(mine, "avg")
        same(mw.all_reduce(mine, "avg"), first)
        same(mw.broadcast(first), first)


@case
def send_and_recv_around_a_ring():
    me, n = mw.rank(), mw.world_size()
    after, before = (me + 1) % n, (me - 1) % n
    kinds = [((), torch.float32), ((0, 2), torch.bool), ((900, 500), torch.bfloat16)]
    handles = [mw.recv(before, async_op=True) for _ in kinds]
    for shape, dtype in kinds:
        mine = values(me, shape, dtype)
        mw.send(mine.t(), after)
        mine.zero_()
    mw.barrier()
    for handle, (shape, dtype) in reversed(list(zip(handles, kinds))):
        same(handle.wait(), values(before, shape, dtype).t())
    mw.send(torch.tensor([me]), after, async_op=True).wait()
    out = torch.empty(1, dtype=torch.int64)
    assert mw.recv(before, out=out) is out and out.item() == before


@case
def backward_is_the_gradient_of_all_ranks_losses():
    me, n = mw.rank(), mw.world_size()

    def check(collective, oracle, shapes):
        inputs = [values(r, shapes[r]).double().requires_grad_() for r in range(n)]
        mine = inputs[me].detach().requires_grad_()
        loss = lambda y, r: (y * values(10 + r, y.shape)).sum()  # noqa: E731
        loss(collective(mine), me).backward()
        total = sum(loss(oracle(inputs, r), r) for r in range(n))
        (expected,) = torch.autograd.grad(total, inputs[me], materialize_grads=True)
        torch.testing.assert_close(mine.grad, expected)

    even, uneven = [(5, 7)] * n, [(5, r) for r in range(n)]
    for op in ("sum", "avg", "max", "min", "prod"):
        whole = lambda xs, r, op=op: OPS[op](torch.stack(xs))  # noqa: E731
        check(functools.partial(mw.all_reduce, op=op), whole, even)
        part = lambda xs, r, whole=whole: chunk(whole(xs, r), 1, r)  # noqa: E731
        check(functools.partial(mw.reduce_scatter, op=op, dim=1), part, even)
    check(lambda x: mw.all_gather(x, 1), lambda xs, r: torch.cat(xs, 1), uneven)
    check(lambda x: mw.broadcast(x, 1, async_op=True).wait(), lambda xs, r: xs[1], even)
    check(lambda x: mw.all_reduce(x, out=torch.empty_like(x)), lambda xs, r: sum(xs), even)
    for split in (0, 1):
        oracle = lambda xs, r, d=split: torch.cat([chunk(x, d, r) for x in xs], 1)  # noqa: E731
        check(functools.partial(mw.all_to_all, split_dim=split, concat_dim=1), oracle, uneven)
    ring = lambda x: mw.send(x, (me + 1) % n) + mw.recv((me - 1) % n)  # noqa: E731
    check(ring, lambda xs, r: xs[(r - 1) % n], uneven)


@case
def backward_is_differentiable_too():
    x = torch.ones(2, requires_grad=True)
    (first,) = torch.autograd.grad(mw.all_reduce(x).square().sum(), x, create_graph=True)
    first.sum().backward()
    same(x.grad, torch.full((2,), 2.0 * mw.world_size() ** 2))


@case
def messages_of_many_pieces():
    check_messages([(3,), (0,), (), (700, 300), (5, 2), *[(k,) for k in range(9)], (40_000,)])
    check_messages([(k, 61) for k in range(70)])
    check_messages([(5,), (520, 520), (0,), (7, 3), (300_000,)])


def check_messages(shapes):
    own, label = job.current(), Label("bucket", "here")
    me, n, transport = own.rank, own.world_size, own.transport

    def message(seed):
        return [values(seed, shape) for shape in shapes]

    def room():  # Other shapes and strides than the sender's, but the same numbers of elements.
        return [
            torch.empty(shape).t() if len(shape) == 2 else torch.empty(shape) for shape in shapes
        ]

    def flat(pieces):
        return torch.cat([piece.reshape(-1) for piece in pieces])

    inboxes = [room() for _ in range(n)]
    transport.exchange(own.world, [message(me * n + r) for r in range(n)], inboxes, label).wait()
    same(flat(map(flat, inboxes)), flat(flat(message(r * n + me)) for r in range(n)))
    transport.all_gather(own.world, message(me), inboxes, label).wait()
    same(flat(map(flat, inboxes)), flat(flat(message(r)) for r in range(n)))
    sends = [message(me * n + r) for r in range(n)]
    transport.reduce_scatter(own.world, sends, inboxes[0], "sum", label).wait()
    same(flat(inboxes[0]), sum(flat(message(r * n + me)) for r in range(n)))
    mine = [piece.requires_grad_() for piece in message(me)]
    for receive in (inboxes[0], mine):
        transport.all_reduce(own.world, mine, receive, "sum", label).wait()
        same(flat(receive), sum(flat(message(r)) for r in range(n)))
    x = torch.ones(4, 1, 3)  # Two views of the same elements, with different strides.
    transport.all_reduce(own.world, [x.as_strided((4, 1, 3), (3, 7, 1))], [x], "sum", label).wait()
    same(x, torch.full_like(x, n))


@case
def objects_of_any_size():
    mine = "x" * 5000 * mw.rank()
    assert all_gather_object(mine) == ["x" * 5000 * r for r in range(mw.world_size())]
    assert broadcast_object(mine, src=1) == "x" * 5000
    for size in range(4060, 4080):  # around the most that one round holds
        assert set(all_gather_object(b"x" * size)) == {b"x" * size}


@case
def traces_count_payload_from_other_ranks():
    n = mw.world_size()
    block = torch.ones(n * 10)
    with mw.trace(control=True) as outer:
        with mw.trace() as inner:
            all_gather_object(None)
            mw.all_gather(block)
        mw.all_reduce(block)
        mw.reduce_scatter(block)
        mw.all_to_all(block, 0, 0)
        all_gather_object("not payload")
    mw.barrier()
    others = (n - 1) * 40
    assert inner.bytes_received == n * others
    assert outer.bytes_received == (n + 2 + 1 + 1) * others
    assert [event.kind for event in inner.events] == ["all_gather"]
    kinds = ["control", "all_gather", "all_reduce", "reduce_scatter", "all_to_all", "control"]
    assert [event.kind for event in outer.events] == kinds
    assert outer.events[1].group == tuple(range(n))
    assert "test_conformance.py:" in str(outer).splitlines()[1]


@case
def disagreements_are_errors_on_every_rank_and_the_job_goes_on():
    x, n = torch.ones(4, 6), mw.world_size()
    backwards = mw.Mesh.from_ranks(list(range(n))[::-1], ["x"])
    for usual, odd, words in [
        (lambda: mw.all_reduce(x), lambda: mw.all_gather(x), "all_gather"),
        (lambda: mw.all_reduce(x), mw.barrier, "barrier"),
        (lambda: mw.all_reduce(x), lambda: mw.all_reduce(x.view(6, 4)), r"\(6, 4\)"),
        (lambda: mw.all_reduce(x), lambda: mw.all_reduce(torch.ones(10**6)), "1000000"),
        (lambda: mw.all_reduce(x), lambda: mw.all_reduce(x.int()), "int32"),
        (lambda: mw.all_reduce(x), lambda: mw.all_reduce(x, "max"), "op=max"),
        (lambda: mw.all_reduce(x), lambda: mw.all_reduce(x, group=backwards), "group"),
        (lambda: mw.all_gather(x), lambda: mw.all_gather(x[:, :5]), r"\(\*, 5\)"),
        (lambda: mw.all_gather(x), lambda: mw.all_gather(x, 1), "dim=1"),
        (lambda: mw.reduce_scatter(x), lambda: mw.reduce_scatter(x[:0]), r"\(0, 6\)"),
        (lambda: mw.all_to_all(x, 0, 1), lambda: mw.all_to_all(x[:3], 0, 1), r"\(3, \*\)"),
        (lambda: mw.broadcast(x), lambda: mw.broadcast(x, 1), "src=1"),
    ]:
        with pytest.raises(mw.CollectiveError, match=f"rank 1 called .*{words}.*conformance.py:"):
            (odd if mw.rank() == 1 else usual)()
        same(mw.all_reduce(x), x * n)
    own = job.current()
    inboxes = [[torch.empty(3 if (own.rank, r) == (1, 0) else 2)] for r in range(n)]
    with pytest.raises(mw.CollectiveError, match="rank 1 called all_to_all"):
        own.transport.exchange(own.world, [[torch.ones(2)]] * n, inboxes, Label()).wait()


def run_cases(transport):
    """What went wrong in each case. After a failure the ranks are out of step, so it stops."""
    if transport == "nccl":
        transport = "torch"
        mw.init(transport=transport, timeout=60)
        strict.stand_in_for_nccl()
        with pytest.raises(mw.CollectiveError, match=r"rank 1 called all_reduce.*op=max"):
            mw.all_reduce(torch.ones(2), "max" if mw.rank() == 1 else "sum")  # compared unasked
        mw.init(check=True)
    mw.init(transport=transport, timeout=60)
    outcomes = {}
    for name, function in CASES.items():
        try:
            function()
        except Exception:
            return outcomes | {name: traceback.format_exc()}
        outcomes[name] = ""
    return outcomes


SETUPS = {
    "simulator, 4 ranks": (mw.simulate, 4, "auto"),
    "strict backend, 3 ranks": (strict.simulate, 3, "auto"),
    "shared memory, 2 ranks": (mw.launch, 2, "auto"),
    "shared memory, 3 ranks": (mw.launch, 3, "auto"),
    "gloo, 2 ranks": (mw.launch, 2, "torch"),
    "gloo, 3 ranks": (mw.launch, 3, "torch"),
    "gloo standing in for NCCL, 2 ranks": (mw.launch, 2, "nccl"),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_conformance(setup):
    run, world_size, transport = SETUPS[setup]
    outcomes = run(run_cases, world_size, transport)
    failures = [
        f"rank {rank}, {name}:\n{problem}"
        for rank, outcome in enumerate(outcomes)
        for name, problem in outcome.items()
        if problem
    ]
    assert not failures, "\n".join(failures)
    assert all(list(outcome) == list(CASES) for outcome in outcomes)
