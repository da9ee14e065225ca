"""`ckpt tokenize`, and training on text through a tokenizer."""

import pytest
from support.cli import cat, ckpt, inspect
from support.runs import TINY, assert_same_end, contents, events, step_file, train, write_shard, write_text
from support.tokenizers import END, MERGES, added, byte_level, read_shard, small_tokenizer, tokenize, write_json


def merged(merge):
    return 256 + MERGES.index(merge)


@pytest.fixture
def tokenizer(tmp_path):
    return write_json(tmp_path / "tokenizer.json", small_tokenizer())


def test_a_shard_has_exactly_the_tokens_of_the_text(tmp_path, tokenizer):
    expected = [merged("th e"), merged("Ġk ing"), END, 255 - 0xC3, 255 - 0xA9, 255 - 13, 255 - 10]
    assert tokenize(tmp_path, "the king<|endoftext|>é\r\n", tokenizer) == expected
    assert tokenize(tmp_path, "", tokenizer) == []


def test_a_huge_word_and_a_huge_run_of_spaces_are_merged(tmp_path, tokenizer):
    tokens = tokenize(tmp_path, "a" * 400_000 + " " * 400_000, tokenizer)
    assert tokens == [merged("aa aa")] * 100_000 + [merged("ĠĠ ĠĠ")] * 100_000


@pytest.mark.parametrize("threads", [1, 3])
def test_the_order_holds_over_many_batches_of_words(tmp_path, threads):
    digits = {"type": "Digits", "individual_digits": True}
    steps = {"type": "Sequence", "pretokenizers": [digits, byte_level(add_prefix_space=True)]}
    tokenizer = write_json(tmp_path / "tokenizer.json", small_tokenizer(pre_tokenizer=steps))
    text = "".join(map(str, range(60_000)))
    expected = [255 - ord(character) for digit in text for character in " " + digit]
    assert tokenize(tmp_path, text, tokenizer, "--threads", threads) == expected


def test_a_large_vocabulary_takes_32_bits(tmp_path):
    wide = small_tokenizer(added_tokens=[])
    wide["model"]["vocab"]["the"] = 65_536
    assert tokenize(tmp_path, "the", write_json(tmp_path / "wide.json", wide)) == [65_536]


def test_files_can_be_marked_and_the_first_tokens_set_aside(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("the")
    (tmp_path / "b.txt").write_text(" king")
    flags = ["--end-of-text", "--val", "val.bin", "--val-tokens", 3]
    ckpt("tokenize", "?.txt", "--tokenizer", tokenizer, "--out", "new/train.bin", *flags, cwd=tmp_path)
    assert read_shard(tmp_path / "val.bin") == [END, merged("th e"), END]
    assert read_shard(tmp_path / "new/train.bin") == [merged("Ġk ing")]


def split(regex, behavior="Isolated"):
    step = {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": False}
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [step, byte_level()]}}


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"model": {"type": "Unigram"}}, "model Unigram"),
        ({"model": {"dropout": 0.1}}, "dropout"),
        ({"model": {"byte_fallback": True}}, "byte_fallback"),
        ({"model": {"end_of_word_suffix": "</w>"}}, "end_of_word_suffix"),
        ({"model": {"merges": ["x y"]}}, 'merges "x" and "y"'),
        ({"model": {"merges": ["x"]}}, "not two tokens"),
        ({"model": {"vocab": {"a": 0, "b": 0}}}, "to two tokens"),
        ({"model": {"vocab": {"a": 2**31}}}, "no possible number"),
        ({"normalizer": {"type": "NFD"}}, "normalizer NFD"),
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Strip"}]}}, "normalizer Strip"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "pre-tokenizer Metaspace"),
        ({"pre_tokenizer": None}, "without the pre-tokenizer ByteLevel"),
        ({"decoder": {"type": "WordPiece"}}, "decoder WordPiece"),
        ({"post_processor": {"type": "BertProcessing"}}, "post-processor BertProcessing"),
        ({"added_tokens": [added(END + 1, "<s>")]}, "another id"),
        (split("a", "MergedWithNext"), "MergedWithNext"),
        (split(r"\w+"), r"\w"),
        (split(r"\p{N}{1,3}+"), "{1,3}+"),
        (split("a*"), "empty"),
        (split("(a"), "faulty"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, parts, words):
    tokenizer = write_json(tmp_path / "tokenizer.json", small_tokenizer(**parts))
    text = write_text(tmp_path / "text.txt")
    assert words in ckpt("tokenize", text, "--tokenizer", tokenizer, "-o", tmp_path / "out", code=1).stderr


@pytest.mark.parametrize(
    ("text", "flags", "code", "words"),
    [
        (b"one\ntwo\ncaf\xe9 three", [], 1, "byte 11 (0xe9), in line 3"),
        (b"cut \xe9\x87", [], 1, "byte 4"),
        ("the king".encode("utf-16"), [], 1, "UTF-16"),
        ("the king".encode("utf-16-be"), [], 1, "UTF-16"),
        (b"the", ["--val", "val.bin"], 1, "none to train on"),
        (b"the", ["--val", "./old.bin"], 2, "same file"),
        (b"the", ["-o", "text.txt"], 3, "not a token shard"),
        (b"the", ["--tokenizer", "text.txt"], 1, "no tokenizer here"),
    ],
)
def test_a_refusal_changes_no_file(tmp_path, tokenizer, text, flags, code, words):
    (tmp_path / "text.txt").write_bytes(text)
    write_shard(tmp_path / "old.bin", [1, 2, 3])
    before = contents(tmp_path)
    done = ckpt("tokenize", "text.txt", "--tokenizer", tokenizer, "-o", "old.bin", *flags, cwd=tmp_path, code=code)
    assert words in done.stderr
    assert contents(tmp_path) == before


@pytest.fixture
def texts(tmp_path):
    paths = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for seed, path in enumerate(paths):
        path.write_text(write_text(path, seed=seed).read_text(errors="ignore"))
    return paths


def test_training_on_text_is_training_on_its_shard(tmp_path, tokenizer, texts):
    shard = tmp_path / "shard.bin"
    ckpt("tokenize", *texts, "--tokenizer", tokenizer, "-o", shard)
    flags = [*TINY, "--tokenizer", tokenizer, "--steps", 4, "--val-every", 2, "--sample-every", 2]
    train(tmp_path / "text", *flags, "--train", *texts, "--val", *texts)
    train(tmp_path / "shard", *flags, "--train", shard, "--val", shard)
    assert_same_end(tmp_path / "text", tmp_path / "shard")
    assert inspect(tmp_path / "text")["metadata"]["model"]["vocab"] == END + 1


def test_the_tokenizer_travels_in_the_checkpoint(tmp_path, tokenizer, texts):
    flags = [*TINY, "--tokenizer", tokenizer, "--train", texts[0]]
    whole, run, tuned = tmp_path / "whole", tmp_path / "run", tmp_path / "tuned"
    train(whole, *flags, "--steps", 3)
    train(run, *flags, "--steps", 1)
    original, tokens = tokenizer.read_bytes(), tokenize(tmp_path, "the king", tokenizer)
    tokenizer.unlink()
    train(run, "--steps", 2)
    assert "is ignored" in train(run, *flags, "--steps", 3).stderr
    assert_same_end(run, whole)

    train(tuned, "--init", run, "--train", texts[1], "--steps", 1)
    assert cat(tuned, "tokenizer.json") == original
    assert tokenize(tmp_path, "the king", tuned) == tokenize(tmp_path, "the king", step_file(tuned, 1)) == tokens


def test_a_resume_with_another_tokenizer_is_refused(tmp_path, tokenizer, texts):
    train(tmp_path / "run", *TINY, "--tokenizer", tokenizer, "--train", texts[0], "--steps", 1)
    write_json(tokenizer, small_tokenizer(model={"merges": MERGES[:2]}))
    assert "DataChanged" in train(tmp_path / "run", "--tokenizer", tokenizer, "--steps", 2, code=1).stderr


def test_a_large_model_is_never_trained_on_bytes_in_silence(tmp_path, texts):
    for vocab in (257, 5000):
        base, tuned = tmp_path / f"base{vocab}", tmp_path / f"tuned{vocab}"
        assert not train(base, *TINY, "--train", texts[0], "--vocab", vocab, "--steps", 0).stderr
        done = train(tuned, "--init", base, "--train", texts[0], "--steps", 0)
        assert ("raw bytes" in done.stderr) == (vocab > 257)
    assert "--tokenizer" in events(tuned, "warning")[0]["message"]


@pytest.fixture
def folder(tmp_path, texts):
    """A Hugging Face folder without a tokenizer."""
    train(tmp_path / "base", *TINY, "--train", texts[0], "--vocab", END + 1, "--steps", 0)
    ckpt("convert", tmp_path / "base", tmp_path / "folder", "--to", "hf", "--allow-lossy")
    return tmp_path / "folder"


def test_a_model_whose_tokenizer_is_not_implemented_trains_on_shards_only(tmp_path, texts, folder):
    tokenizer = write_json(folder / "tokenizer.json", small_tokenizer(normalizer={"type": "NFKC"}))
    assert "NFKC" in train(tmp_path / "run", "--init", folder, "--train", texts[0], code=1).stderr
    shard = write_shard(tmp_path / "shard.bin", [1] * 300)
    assert "NFKC" in train(tmp_path / "run", "--init", folder, "--train", shard, "--steps", 1).stderr
    assert cat(tmp_path / "run", "tokenizer.json") == tokenizer.read_bytes()


def test_a_tokenizer_in_an_older_form_is_refused_until_one_is_named(tmp_path, tokenizer, texts, folder):
    (folder / "merges.txt").write_text("\n".join(MERGES))
    flags = ["--init", folder, "--train", texts[0], "--batch", 2]
    assert "merges.txt" in train(tmp_path / "run", *flags, code=1).stderr
    for out, total in (("whole", 2), ("run", 1), ("run", 2)):
        train(tmp_path / out, *flags, "--tokenizer", tokenizer, "--steps", total)
    assert_same_end(tmp_path / "run", tmp_path / "whole")
