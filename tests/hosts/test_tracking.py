"""Loggers and FLOPs with two hosts."""

import contextlib

import pytest
import tiny
from processes import Hosts
from test_flops import by_hand
from test_loggers import Recorder

import gptbert as gb


def tracked(corpus, out):
    result = gb.pretrain(tiny.settings("gpt", corpus, out, steps=2, batch_size=3, logger=(logger := Recorder())))
    return list(logger.lines), bool(logger.scores), logger.failures, result.flops


@pytest.mark.slow
def test_only_the_first_host_logs_and_both_count_the_whole_batch(corpus, tmp_path):
    flops = 2 * 3 * by_hand(16, 16 * 17 // 2, 16)
    with contextlib.closing(Hosts(2, 1)) as pair:
        assert list(pair.run(tracked, corpus, tmp_path)) == [([1, 2], True, [False], flops), ([], False, [], flops)]
