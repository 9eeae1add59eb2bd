from itertools import combinations

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from ithaca.parallel_state import Layout, ProcessGroupManager, Refusal
from ithaca.parallel_state.layout import AXES, chunks, even_parts
from tests.ranks import run_ranks

layouts = st.builds(Layout, **{axis: st.integers(1, 3) for axis in AXES})
AXIS_SETS = [axes for count in (1, 2, 3) for axes in combinations(AXES, count)]


@given(layouts, st.sampled_from(AXIS_SETS))
def test_groups_are_megatrons(layout, axes):
    from megatron.core.parallel_state import RankGenerator

    # Megatron has four usable axes, so two neighbouring pairs of ours are merged in turn.
    for merged in [
        {"tp": ["tp"], "cp": ["sp", "ring"], "dp": ["dp", "replicas"], "pp": ["pp"]},
        {"tp": ["tp", "sp"], "cp": ["ring"], "dp": ["dp"], "pp": ["replicas", "pp"]},
        {"tp": ["tp"], "cp": ["sp"], "dp": ["ring", "dp"], "pp": ["replicas", "pp"]},
        {"tp": ["tp", "sp"], "cp": ["ring", "dp"], "dp": ["replicas"], "pp": ["pp"]},
    ]:
        theirs = [name for name, ours in merged.items() if set(ours) & set(axes)]
        generator = RankGenerator(ep=1, order="tp-cp-dp-pp", **{n: layout.size(*ours) for n, ours in merged.items()})
        expected = generator.get_ranks("-".join(theirs))
        assert layout.groups(*(axis for name in theirs for axis in merged[name])) == expected


@given(layouts, st.sampled_from(AXIS_SETS))
def test_a_ranks_index_is_its_place_in_its_group(layout, axes):
    groups = layout.groups(*axes)
    assert sorted(rank for group in groups for rank in group) == list(range(layout.world_size))
    assert all(layout.index(rank, *axes) == i for group in groups for i, rank in enumerate(group))


@given(st.integers(1, 200), st.integers(1, 20))
def test_splits(size, parts):
    assert [list(c) for c in chunks(range(size), parts) if c] == [c.tolist() for c in torch.arange(size).chunk(parts)]
    even = even_parts(range(5, 5 + size), parts)
    assert [i for part in even for i in part] == list(range(5, 5 + size))
    assert len(even) == parts and max(map(len, even)) - min(map(len, even)) <= 1


def test_an_impossible_layout_is_refused():
    with pytest.raises(Refusal, match=r"parallel.tp=2 × parallel.sp=3 needs a multiple of 6 ranks, but the job has 8"):
        Layout.for_world(8, tp=2, sp=3, ring=1)


def members(layout):
    manager = ProcessGroupManager(layout, torch.device("cpu"))
    groups = {axis: getattr(manager, axis) for axis in (*AXES, "shard")}
    return {axis: dist.get_process_group_ranks(g.process_group) for axis, g in groups.items() if g.size > 1}


@pytest.mark.parametrize("layout", [Layout(tp=2, sp=2, dp=2), Layout(ring=2, replicas=2, pp=2)], ids=str)
def test_the_real_groups_follow_the_arithmetic(layout):
    for rank, groups in enumerate(run_ranks(8, members, layout)):
        assert len(groups) == 4
        for axis, group in groups.items():
            assert rank in group and group in layout.groups(*(("dp", "ring", "sp") if axis == "shard" else (axis,)))
