import json
from statistics import mean

import pytest

from experiments.records.corpus import Corpus


def test_the_corpus_never_changes_since_stored_runs_are_audited_against_it():
    assert Corpus(requests=100).digest()[:16] == "16834f5da81a25ea"


def test_a_smaller_corpus_is_the_start_of_a_larger_one():
    assert list(Corpus(requests=10).lines("m")) == list(Corpus(requests=100).lines("m"))[:10]


def test_every_option_changes_the_digest():
    changes = [{}, {"requests": 11}, {"seed": 1}, {"input_words": 33}, {"output_tokens": 17}]
    assert len({Corpus(**{"requests": 10} | change).digest() for change in changes}) == 5


def test_lines_differ_and_their_lengths_vary_around_the_means():
    corpus = Corpus(requests=1000, input_words=40, output_tokens=20)
    bodies = [json.loads(line)["body"] for line in corpus.lines("m")]
    prompts = [body["messages"][-1]["content"] for body in bodies]
    words = [len(prompt.split()) - 1 for prompt in prompts]
    limits = [body["max_tokens"] for body in bodies]

    assert len(set(prompts)) == 1000
    assert (min(words), max(words), min(limits), max(limits)) == (20, 60, 10, 30)
    assert (mean(words), mean(limits)) == pytest.approx((40, 20), rel=0.03)
