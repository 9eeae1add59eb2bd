import itertools
import threading

import pytest

from ithaca.engine.data import prefetch


@pytest.mark.parametrize("depth", [0, 1, 4])
def test_items_and_errors_come_in_order(depth):
    with prefetch([None, 1, 2], depth) as items:
        assert list(items) == [None, 1, 2]
    with prefetch(map(lambda n: 6 // n, [1, 2, 0, 3]), depth) as items:
        assert [next(items), next(items)] == [6, 3]
        with pytest.raises(ZeroDivisionError):
            next(items)
        assert list(items) == []


def test_one_thread_reads_a_bounded_way_ahead_and_ends_with_the_block():
    threads, ahead = [], threading.Event()

    def endless():
        for number in itertools.count():
            threads.append(threading.current_thread())
            if number == 3:
                ahead.set()
            yield number

    with pytest.raises(KeyError), prefetch(endless(), 3) as items:
        assert next(items) == 0
        assert ahead.wait(60)
        raise KeyError
    assert len(threads) == 4 and len(set(threads)) == 1
    assert not threads[0].is_alive()
    assert list(items) == []
