"""The parallel layers and the loss against megatron-core's, on real ranks."""

import pytest
import torch
import torch.nn.functional as F

from ithaca.models.batch import NO_TARGET
from ithaca.models.embedding import VocabParallelEmbedding
from ithaca.models.loss import HeadLoss, Targets
from ithaca.models.ops.linears import Linear, Ops
from ithaca.models.spec import Norm
from ithaca.parallel_state import Layout, ProcessGroupManager
from ithaca.parallel_state.collectives import all_gather, all_reduce
from tests.ranks import run_ranks
from tests.watching import LargestTensor


def twins(theirs):
    """Copies of a layer's parameters, made loud. Those that tp does not split are equal on all ranks."""
    for each in theirs.parameters():
        each.data.normal_() if getattr(each, "tensor_model_parallel", False) else each.data.fill_(0.5)
    return [torch.nn.Parameter(each.detach().clone()) for each in theirs.parameters()]


def check_against_megatron():
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.model_parallel_config import ModelParallelConfig

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    groups = ProcessGroupManager(Layout(tp=2), torch.device("cpu"))
    config = ModelParallelConfig(tensor_model_parallel_size=2, use_cpu_initialization=True)
    common = {"config": config, "init_method": torch.nn.init.normal_}
    theirs = [
        tensor_parallel.VocabParallelEmbedding(20, 8, **common),
        tensor_parallel.ColumnParallelLinear(8, 12, bias=True, **common),
        tensor_parallel.RowParallelLinear(12, 8, bias=True, input_is_parallel=True, skip_bias_add=False, **common),
        tensor_parallel.ColumnParallelLinear(8, 20, bias=False, **common),
    ]
    torch.manual_seed(groups.rank)
    ours, ops = [twins(each) for each in theirs], Ops(groups.tp)
    tokens, targets = torch.randint(20, (2, 14), generator=torch.Generator().manual_seed(0))

    expected = theirs[2](theirs[1](theirs[0](tokens[:, None]))[0].tanh())[0]
    logits = theirs[3](F.rms_norm(expected, [8], eps=1e-6))[0]
    expected_loss = tensor_parallel.vocab_parallel_cross_entropy(logits, targets[:, None]).mean()
    expected_loss.backward()
    [wide] = ops.column(VocabParallelEmbedding(ours[0][0], 20, groups.tp)(torch.empty(0), tokens), Linear(*ours[1]))
    hidden = ops.row(wide.tanh(), Linear(*ours[2]))
    head_loss = HeadLoss(vocab_size=20, first_id=10 * groups.rank, norm=Norm(1e-6), ops=Ops(groups.tp), tile_tokens=6)
    loss = head_loss(hidden, torch.ones(8), ours[3][0], Targets(targets, targets, torch.tensor(1 / 14))).objective
    loss.backward()

    torch.testing.assert_close(all_gather(hidden.detach(), groups.tp).wait(), expected[:, 0])
    torch.testing.assert_close(loss, expected_loss)
    all_reduce(ours[2][1].grad, groups.tp)  # the engine does this once a step
    for mine, other in zip(ours, theirs, strict=True):
        for parameter, wanted in zip(mine, other.parameters(), strict=True):
            torch.testing.assert_close(parameter.grad, wanted.grad)


def test_embedding_linears_and_loss_equal_megatrons():
    run_ranks(2, check_against_megatron)


def loss_inputs(tokens, hidden, vocab_size, **options):
    torch.manual_seed(0)
    x, norm, head = (torch.randn(shape, **options) for shape in [(tokens, hidden), (hidden,), (vocab_size, hidden)])
    targets = torch.randint(vocab_size, (tokens,), device=x.device)
    return [
        x.requires_grad_(),
        norm.requires_grad_(),
        head.requires_grad_(),
        Targets(targets, targets, torch.ones((), device=x.device)),
    ]


def test_the_loss_obeys_a_later_scale_and_needs_no_gradient_mode():
    *leaves, given = loss_inputs(11, 8, 13)
    targets = given.ids
    targets[3] = NO_TARGET
    head_loss = HeadLoss(vocab_size=13, first_id=0, norm=Norm(1e-6), tile_tokens=4)
    expected = F.cross_entropy(F.rms_norm(leaves[0], [8], leaves[1], 1e-6) @ leaves[2].T, targets, reduction="sum")
    grads = torch.autograd.grad(0.3 * head_loss(*leaves, given).objective, leaves)
    torch.testing.assert_close(grads, torch.autograd.grad(0.3 * expected, leaves))
    with torch.no_grad():
        torch.testing.assert_close(head_loss(*leaves, given).objective, expected)


def test_a_well_predicted_token_keeps_its_gradient_in_bf16():
    x, norm = torch.ones(1, 2, dtype=torch.bfloat16), torch.ones(2, dtype=torch.bfloat16)
    head = torch.tensor([[4.0, 4.0], [0.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    HeadLoss(vocab_size=2, first_id=0, norm=Norm(0))(
        x, norm, head, Targets(*torch.tensor([[0], [0]]), torch.ones(()))
    ).objective.backward()
    miss = torch.tensor(-8.0).sigmoid().item()
    assert head.grad[:, 0].tolist() == pytest.approx([-miss, miss], rel=0.01)


def check_a_target_on_a_rank_without_mass():
    tp = ProcessGroupManager(Layout(tp=2), torch.device("cpu")).tp
    x, norm, targets = torch.ones(2, 2, requires_grad=True), torch.ones(2, requires_grad=True), torch.tensor([3, 0])
    head = torch.tensor([[90.0, 80], [85, 84], [-70, -80], [-60, -95]], requires_grad=True)
    expected = F.cross_entropy(F.rms_norm(x, [2], norm, 0.5) @ head.T, targets, reduction="sum")
    head_loss = HeadLoss(vocab_size=4, first_id=2 * tp.rank, norm=Norm(0.5), ops=Ops(tp))
    loss = head_loss(
        x.chunk(2)[tp.rank], norm, head.chunk(2)[tp.rank], Targets(targets, targets, torch.ones(()))
    ).objective
    grads = [all_reduce(grad, tp) for grad in torch.autograd.grad(loss, [x, norm, head])]
    torch.testing.assert_close(grads, list(torch.autograd.grad(expected, [x, norm, head])), rtol=1e-4, atol=1e-4)


def test_a_target_whose_probability_underflows_keeps_its_gradient():
    run_ranks(2, check_a_target_on_a_rank_without_mass)


@pytest.mark.parametrize("tile_tokens", [4096, 131072])
def test_no_tensor_needs_64_bit_offsets(tile_tokens):
    inputs = loss_inputs(131072, 2560, 151936, device="meta", dtype=torch.bfloat16)
    with LargestTensor() as seen:
        HeadLoss(vocab_size=151936, first_id=0, norm=Norm(1e-6), tile_tokens=tile_tokens)(*inputs).objective.backward()
    assert 4096 * 151936 <= seen.elements < 2**31
