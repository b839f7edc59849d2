"""Tokenizing a shared prefix once gives exactly the ids that the library gives for whole texts."""

import functools
import random

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from scheduling.prompts import splitting
from scheduling.prompts.splitting import Splitter
from scheduling.prompts.tokenizer import Tokenizer

if hasattr(tokenizers.Tokenizer, "compile"):
    pytest.skip("Version 1 is given whole texts.", allow_module_level=True)

from tokenizers import AddedToken, Regex, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [
    *["the", " the", " cat", " Cat", "cat", " of", "a"] * 3,
    *[" ", "  ", "\n", "\t", "\u00a0", "\x00", "'s", ".", "!\n", "12", "7", "<", "[", "▁"],
    *["\u0301", "é", "ΟΔΟΣ", "кот", "猫", "ﬁ", "🙂", "<s>", "<s>", "</s>", "[SEP]", "<s><s>"],
]
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)


def split_by(pattern):
    return pre.Sequence([pre.Split(Regex(pattern), "isolated"), BYTES])


# The model, the normalizer and the pre-tokenizer.
SPLIT_AT_WORDS = {
    "gpt2": ("BPE", None, pre.ByteLevel(add_prefix_space=False)),
    "roberta": ("BPE", None, pre.ByteLevel(add_prefix_space=True)),
    "smollm": ("BPE", None, pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=True)])),
    "llama3": ("BPE", norm.NFC(), split_by(LLAMA_3)),
    "tekken": ("BPE", None, split_by(TEKKEN)),
    "metaspace": ("BPE", None, pre.Metaspace(prepend_scheme="first")),
    "unigram": ("Unigram", norm.NFKC(), pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()])),
    "bert": ("WordPiece", norm.BertNormalizer(), pre.BertPreTokenizer()),
}
NOT_SPLIT_AT_WORDS = {
    "llama2": ("BPE", norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]), None),
    "mistral": ("BPE", None, pre.Metaspace(prepend_scheme="first", split=False)),
    "bytes": ("BPE", None, BYTES),
    "trailing spaces": ("BPE", None, split_by(r"\S+ ?|\s+")),
    "replacing": ("BPE", norm.Replace("e c", "ec"), pre.ByteLevel(add_prefix_space=False)),
    "first": ("BPE", None, pre.Sequence([pre.ByteLevel(), pre.Metaspace(prepend_scheme="first")])),
}
KINDS = SPLIT_AT_WORDS | NOT_SPLIT_AT_WORDS

added_tokens = st.builds(
    AddedToken,
    st.sampled_from(["cat", "the cat", " of", "the ", " ", "  ", "<s><s>", "a<", "</s>", "[SEP]"]),
    lstrip=st.booleans(),
    rstrip=st.booleans(),
    single_word=st.booleans(),
    normalized=st.booleans(),
)


@functools.cache
def trained(kind):
    name, normalizer, pre_tokenizer = KINDS[kind]
    is_unigram = name == "Unigram"
    model = getattr(models, name)(**{} if is_unigram else {"unk_token": "<unk>"})
    tokenizer, draw = tokenizers.Tokenizer(model), random.Random(0)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    trainer = {"BPE": trainers.BpeTrainer, "WordPiece": trainers.WordPieceTrainer}.get(
        name, functools.partial(trainers.UnigramTrainer, unk_token="<unk>")
    )
    tokenizer.train_from_iterator(
        ["".join(draw.choices(PIECES, k=12)) for _ in range(300)],
        trainer(vocab_size=300, special_tokens=["<unk>", "<s>", "[SEP]"], show_progress=False),
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A [SEP]", special_tokens=[("<s>", 1), ("[SEP]", 2)]
    )
    return tokenizer.to_str()


@pytest.mark.parametrize("kind", KINDS)
@given(added=st.lists(added_tokens, max_size=2), seed=st.integers(), special=st.booleans())
def test_the_ids_are_those_of_the_whole_text(kind, added, seed, special):
    library, draw = tokenizers.Tokenizer.from_str(trained(kind)), random.Random(seed)
    library.add_tokens(added)
    texts = [""]
    for _ in range(4):  # A tree, whose branches share prefixes at several levels.
        texts = [text + "".join(draw.choices(PIECES, k=5)) for text in texts for _ in range(3)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitting, "_SHORTEST_SHARED", 4)
        ids = Tokenizer(library.to_str()).encode(texts, add_special_tokens=special)

    assert ids == [library.encode(text, add_special_tokens=special).ids for text in texts]


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_prefix_is_split_off_as_far_as_is_safe(kind):
    system, user = "<s>" + "猫" * 300, "<s>the cat of the"
    splitter = Splitter(tokenizers.Tokenizer.from_str(trained(kind)))

    first, second = splitter.split([f"{system}{user} cat {end}" for end in "12"])

    assert first[0] == second[0] == (system + user if kind in SPLIT_AT_WORDS else system)


def test_a_template_that_does_more_than_surround_the_text_gets_whole_texts():
    library = tokenizers.Tokenizer.from_str(trained("gpt2"))
    library.post_processor = processors.TemplateProcessing(
        single="$A <s> $A", special_tokens=[("<s>", 1)]
    )
    texts = ["the cat " * 40 + end for end in "12"]

    ids = Tokenizer(library.to_str()).encode(texts, add_special_tokens=True)

    assert ids == [library.encode(text).ids for text in texts]
