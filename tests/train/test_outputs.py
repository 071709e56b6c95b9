"""What comes back beside a call's rows: their sizes, and values that other outputs come from."""

import warnings

import pytest
import torch
from torch import nn

import meshwright as mw
from tests.parallel import assert_close

ROWS = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


class Returning(nn.Module):
    def __init__(self, returns, way="program"):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.returns, self.way = (
            *(nn.Linear(4, 4) for _ in "ab"),
            returns,
            way,
        )

    def forward(self, x):
        if self.way != "program":
            self.first.bias.sum().item()
        if self.way == "whole batch":
            x = x + 0 * x.roll(1, 0)
        hidden = self.first(x)
        return self.returns(self.second(hidden), hidden)


def own_rows():
    return ROWS.split([3, 1])[mw.rank()]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", ["program", "eager", "whole batch"])
def test_sizes_beside_rows_are_this_ranks(way):
    def policy(out, _):
        return torch.distributions.Categorical(logits=out, validate_args=False)

    def main():
        x, plain = own_rows(), Returning(policy)(own_rows())
        found = mw.parallelize(Returning(policy, way), (x,))(x)
        assert found.sample().shape == found.batch_shape == (len(x),)
        assert_close(found.log_prob(x.argmax(1)), plain.log_prob(x.argmax(1)))
        model = mw.parallelize(
            Returning(lambda out, _: (out, out.numel(), out.shape[:1]), way), (x,)
        )
        assert model(x)[1:] == (4 * len(x), (len(x),))
        assert model.stats.program_calls == (way == "program")

    mw.simulate(main, 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", ["program", "whole batch"])
def test_other_numbers_stay_as_on_one_device(way):
    def main():
        x = own_rows()
        for returns in (lambda out, _: (out, out.shape[1]), lambda out, _: (out.sum(), len(out))):
            assert mw.parallelize(Returning(returns, way), (x,))(x)[1] == 4

    mw.simulate(main, 2)


def hooked(out, hidden):
    hidden.register_hook(torch.neg)
    (out.sum() + hidden.sum()).backward()


def retained(out, hidden):
    hidden.retain_grad()
    out.sum().backward()


def harmless(out, hidden):
    out.register_hook(torch.neg)
    torch.autograd.grad(out.square().sum(), out, retain_graph=True)
    (out.sum() + hidden.sum()).backward()


def only_hidden(out, hidden):
    hidden.register_hook(lambda gradient: None)
    hidden.sum().backward()


@pytest.mark.parametrize(
    ("use", "warns"),
    [
        (hooked, True),
        (retained, True),
        (lambda out, hidden: torch.autograd.grad(out.sum() + hidden.sum(), hidden), True),
        (harmless, False),
        (only_hidden, False),
    ],
)
def test_a_part_of_an_outputs_gradient_does_not_pass_for_the_whole(use, warns):
    def main():
        model = mw.parallelize(Returning(lambda *both: both), (own_rows(),))
        use(*model(own_rows()))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mw.simulate(main, 2)
    assert ["output tensor 1" in str(each.message) for each in caught] == [True] * 2 * warns
