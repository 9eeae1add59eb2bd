"""The mistakes of a plugin's author are refused by name, before a step."""

from dataclasses import dataclass, replace

import pytest
import torch

from ithaca.engine import Optimizer, Shard, Step
from ithaca.models import GatedMlp, LossTerm, Mixer, Norm, Param, SoftmaxAttention, SublayerKeys, column, register, row
from ithaca.models.contracts import check_contracts
from ithaca.models.loss import HeadLoss, Targets
from ithaca.parallel_state import Refusal
from tests.oracle import make_config


@dataclass(frozen=True, kw_only=True)
class Mixing(Mixer):
    how: object

    def params(self, hidden_size):
        return column("a", hidden_size, 8, heads="query") | row("b", 8, hidden_size, heads="query")

    def project(self, x, weights, ops):
        return [ops.column(x, weights["a"])[0].unflatten(1, (-1, 4))]

    def mix(self, inputs, weights, positions):
        return self.how(inputs[0], positions[:, None, None])

    def output(self, mixed, weights, ops):
        return ops.row(mixed.flatten(1), weights["b"])


@dataclass(frozen=True, kw_only=True)
class Mlp(GatedMlp):
    how: object

    def forward(self, x, weights, ops):
        return self.how(super().forward(x, weights, ops))


class Term(LossTerm):
    how: object

    def by_token(self, tokens):
        return self.how(tokens.cross_entropy)


def mixer(how):
    return {"mixer": Mixing(num_heads=2, head_dim=4, how=how)}


def ffn(how, **fields):
    return {"ffn": Mlp(width=8, how=how, **fields)}


def check(dtype, term=None, **sublayers):
    spec = make_config().model.spec
    spec = replace(spec, layers=(spec.layers[0], replace(spec.layers[1], **sublayers)))
    check_contracts(spec, [Term(how=term)] if term else [], torch.device("cpu"), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (mixer(lambda x, positions: x + 0.1 * x.roll(-1, 0)), "Mixing for a token changes .* neither ahead"),
        (mixer(lambda x, positions: x + 0.1 * x.roll(1, 0)), "Mixing for a token changes"),
        (mixer(lambda x, positions: x.transpose(0, 1)), r"`mix` gives the shape \[2, 24, 4\].* \[24, 2, 4\]"),
        (mixer(lambda x, positions: x.missing), r"Mixing fails .*test_contracts\.py, line \d+: AttributeError"),
        (ffn(lambda y: y - y.mean(0)), "Mlp for a token changes"),
        (ffn(lambda y: torch.nn.functional.dropout(y, 0.1)), "or by chance"),
        (ffn(lambda y: y, losses=("size",)), "one tensor for each of losses"),
        (ffn(lambda y: [y, y.sum()], losses=("size",)), r"`forward` gives the shape \[\]"),
        ({"term": lambda loss: loss.mean()}, r"Term fails .* `by_token` gives the shape \[\]"),
        ({"term": lambda loss: loss.detach()}, "has no gradient"),
        ({"term": lambda loss: loss / loss.max()}, "Term for a token changes"),
    ],
)
def test_a_part_that_breaks_its_contract_is_refused(dtype, parts, words):
    sound = mixer(lambda x, positions: x + x.roll(1, 0) * (positions > 0)) | ffn(torch.tanh)
    check(dtype, torch.square, **sound)
    with pytest.raises(Refusal, match=words):
        check(dtype, **parts)


def test_mistakes_in_a_class_are_named():
    with pytest.raises(TypeError, match="needs a name"):
        register(Term)
    with pytest.raises(TypeError, match="Keys needs the method `build`"):
        register("keys")(type("Keys", (SublayerKeys,), {"__module__": __name__}))
    with pytest.raises(Refusal, match=r"Mlp\.losses cannot be hashed"):
        ffn(None, losses=["size"])

    with pytest.raises(Refusal, match="derive Own from Mixer"):
        type("Own", (SoftmaxAttention,), {"mix": Mixing.mix})(num_heads=1, kv_heads=1, head_dim=2, rope=None)

    class Returning(Optimizer):
        def state_shapes(self, param):
            return {}

        def update(self, shard, step):
            return shard.weight - shard.grad

    with pytest.raises(Refusal, match="in place"):
        Returning().update_all([Shard("w", Param((1,)), torch.ones(1), torch.ones(1), {}, (), None)], Step(1, 0.1))


def test_the_head_uses_a_norm_of_the_familys_own():
    class Doubled(Norm):
        def __call__(self, x, weight, ops):
            return 2 * super().__call__(x, weight, ops)

    x, head, ids = torch.ones(1, 2), torch.tensor([[1.0, 0], [0, 0]]), torch.tensor([0])
    found = (
        HeadLoss(vocab_size=2, first_id=0, norm=Doubled(0))
        .scores(x, torch.ones(2), head, Targets(ids, ids, torch.ones(())))
        .losses
    )
    assert found.item() == pytest.approx(-torch.tensor(2.0).sigmoid().log().item())
