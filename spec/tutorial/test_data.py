"""The tutorial's dictionaries, sentences and batches."""

import itertools

import torch

from transformer_spec.core.clause import clause

MARKERS = ["<bos>", "<eos>", "<pad>"]
IRON_MAN, LOVE_YOU = [0, 3, 5, 13, 14, 1, 2, 2], [0, 3, 6, 7, 4, 11, 9, 1]


def demo_dataset(impl):
    return impl.Dataset(impl.Dictionary(impl.en_dict), impl.Dictionary(impl.cn_dict), impl.sentence_pair_demo, 8, 8)


def numbered(words):
    return {word: i for i, word in enumerate(words)}


@clause("data.dictionaries-are-the-tutorials", source="tutorial §2.1", claims=[107, 108, 109])
def test_the_dictionaries_number_the_tutorials_words(impl):
    """`cn_dict` numbers the tutorial's 18 tokens and `en_dict` its 15, both starting <bos>, <eos>, <pad>."""
    english = "i three am love you he times is thousand hello iron man"
    assert impl.cn_dict == numbered([*MARKERS, *"是千你万在我人三一侠遍二爱好", "钢铁"])
    assert impl.en_dict == numbered(MARKERS + english.split())


@clause("data.the-corpus-is-two-pairs", source="tutorial §2.1", claims=[110, 111, 112])
def test_the_corpus_is_two_segmented_pairs(impl):
    """The corpus is two English-Chinese pairs, cut into dictionary words and wrapped in <bos> and <eos>."""
    assert [[" ".join(side) for side in pair] for pair in impl.sentence_pair_demo] == [
        ["<bos> i am iron man <eos>", "<bos> 我 是 钢铁 侠 <eos>"],
        ["<bos> i love you three thousand times <eos>", "<bos> 我 爱 你 三 千 遍 <eos>"],
    ]
    for english, chinese in impl.sentence_pair_demo:
        assert set(english) <= set(impl.en_dict) and set(chinese) <= set(impl.cn_dict)


@clause("data.words-become-a-padded-row", source="tutorial §2.4", claims=[120, 136])
def test_words_become_one_right_padded_row_of_ids(impl):
    """`transform_words_to_tensor` gives one row of ids, padded on the right to 8, and `i2w` maps them back."""
    english = impl.Dictionary(impl.en_dict)
    words = ["<bos>", "i", "am", "iron", "man", "<eos>"]
    row = impl.transform_words_to_tensor(words, english)
    assert (row.tolist(), row.dtype) == ([IRON_MAN], torch.int64)
    assert [english.i2w[i] for i in IRON_MAN] == [*words, "<pad>", "<pad>"]
    assert impl.transform_words_to_tensor(words, english, 6).tolist() == [IRON_MAN[:6]]
    assert (english.w2i, len(english)) == (impl.en_dict, 15)


@clause("data.unk-stands-for-unknown-words", source="erratum E9")
def test_unknown_words_become_unk_where_the_dictionary_has_it(impl):
    """In a dictionary that has <unk>, every unknown word takes its id."""
    dictionary = impl.Dictionary(numbered([*MARKERS, "man", "<unk>"]))
    assert dictionary.ids(["spider", "man", "Man"]) == [4, 3, 4]


@clause("data.the-demo-has-twelve-examples", source="tutorial §2.3", claims=[6, 122, 124, 125, 129, 130, 131, 132, 133])
def test_the_two_pairs_give_twelve_examples(impl):
    """The two pairs give 12 examples, starting <bos> → 我, <bos> 我 → 是, then 钢铁, 侠 and <eos>."""
    dataset = demo_dataset(impl)
    src, tgt_in, tgt_out, _, _ = dataset.get_batch(12)
    assert len(dataset) == 12
    assert src.tolist() == [IRON_MAN] * 5 + [LOVE_YOU] * 7
    assert tgt_in[:5].tolist() == [[0, 8, 3, 17, 12][:n] + [2] * (8 - n) for n in range(1, 6)]
    assert tgt_out.tolist() == [8, 3, 17, 12, 1, 8, 15, 5, 10, 4, 13, 1]


@clause("data.each-prefix-is-an-example", source="tutorial §2.3", claims=[125, 127, 133])
def test_every_prefix_is_labelled_with_its_next_word(impl):
    """A target of n tokens gives n - 1 examples: the whole source, one prefix, and the single next word as label."""
    source, target = numbered([*MARKERS, *"abc"]), numbered([*MARKERS, *"cab"])
    pairs = itertools.product(["", "a", "bb", "cab", "abca"], repeat=2)
    corpus = [[("<bos>", *side, "<eos>") for side in pair] for pair in pairs]
    expected = [
        (
            [source[word] for word in src] + [2] * (7 - len(src)),
            [target[w] for w in tgt[:n]] + [2] * (5 - n),
            target[word],
        )
        for src, tgt in corpus
        for n, word in enumerate(tgt)
        if n
    ]
    dataset = impl.Dataset(impl.Dictionary(source), impl.Dictionary(target), corpus, 7, 5)
    batch = dataset.get_batch(len(dataset))
    assert list(zip(*(ids.tolist() for ids in batch[:3]), strict=True)) == expected


@clause("data.batches-are-always-full", source="tutorial §2.3", claims=[126])
def test_batches_go_round_the_examples(impl):
    """Every batch has `batch_size` rows: it goes on from the last batch and starts over after the last example."""
    labels = demo_dataset(impl).get_batch(12)[2].tolist() * 3
    dataset = demo_dataset(impl)
    served = [dataset.get_batch(size)[2].tolist() for size in (1, 5, 5, 5, 13)]
    assert served == [labels[:1], labels[1:6], labels[6:11], labels[11:16], labels[16:29]]


@clause("data.padding-masks-come-on-request", source="tutorial §2.3", claims=[124, 128])
def test_padding_masks_mark_the_padding(impl):
    """The last two items of a batch are None, or on request the masks that are True at `padding_str`."""
    assert demo_dataset(impl).get_batch()[3:] == (None, None)
    for padding, src_id, tgt_id in ("<pad>", 2, 2), ("_", 15, 18):
        dictionaries = impl.Dictionary({**impl.en_dict, "_": 15}), impl.Dictionary({**impl.cn_dict, "_": 18})
        dataset = impl.Dataset(*dictionaries, impl.sentence_pair_demo, 8, 7)
        src, tgt_in, _, src_mask, tgt_mask = dataset.get_batch(2, padding, True)
        assert (src_mask.dtype, tgt_mask.dtype) == (torch.bool, torch.bool)
        assert src_mask.tolist() == [[False] * 6 + [True] * 2] * 2
        assert tgt_mask.tolist() == [[False] + [True] * 6, [False] * 2 + [True] * 5]
        assert (set(src[src_mask].tolist()), set(tgt_in[tgt_mask].tolist())) == ({src_id}, {tgt_id})


@clause("data.three-mask-settings", source="tutorial §3", claims=[150, 154])
def test_each_setting_has_its_masks(impl):
    """The three settings are no mask, True at each <pad> on both sides, and True above the target's diagonal."""
    src, tgt = torch.tensor([[0, 1, 2, 2]]), torch.tensor([[0, 3, 2]])
    masks = {name: {k: m.tolist() for k, m in impl.masks_for(name, src, tgt).items()} for name in impl.MASKINGS}
    assert masks == {
        "none": {},
        "padding": {
            "src_key_padding_mask": [[False, False, True, True]],
            "tgt_key_padding_mask": [[False, False, True]],
        },
        "triangular": {"tgt_mask": [[False, True, True], [False, False, True], [False, False, False]]},
    }
    assert impl.get_padding_mask(src).dtype == impl.get_upper_triangular(3).dtype == torch.bool
