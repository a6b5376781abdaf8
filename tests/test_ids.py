import uuid

import numpy as np
import pyarrow as pa
import pytest
import torch

from lowprec import ZCHEmbedding, ZCHEmbeddingBag, hash_ids

WORDS = ["", "abc", "naïve ☃", "x" * 300]


def test_the_ids_are_the_published_values_of_xxh3():
    assert hash_ids(["", "abc"]).tolist() == [0x2D06800538D394C2, 0x78AF5F94892F3950]
    assert hash_ids("a").view(torch.uint64).item() == 0xE6C632B61E964E1F


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        iter,
        np.array,
        lambda words: np.array(words, dtype=object),
        lambda words: np.array(words, dtype=np.dtypes.StringDType()),
        lambda words: np.array([word.encode() for word in words]),
        lambda words: [words[0], words[1].encode(), np.str_(words[2]), bytearray(words[3].encode())],
        pa.array,
        lambda words: pa.array(words, pa.large_binary()),
        lambda words: pa.array(words).dictionary_encode(),
        lambda words: pa.array(["skipped", *words])[1:],
        lambda words: pa.chunked_array([words[:1], words[1:]]),
    ],
)
def test_every_container_gives_the_same_ids(form):
    assert hash_ids(form(WORDS)).tolist() == [hash_ids(word.encode()).item() for word in WORDS]


def test_a_uuid_is_hashed_as_its_sixteen_bytes():
    values = [uuid.UUID(int=7 << 64), uuid.UUID(int=2**128 - 1)]
    raw = [value.bytes for value in values]
    for form in (values, np.array(values), np.frombuffer(b"".join(raw), "V16"), pa.array(raw, pa.uuid())):
        assert torch.equal(hash_ids(form), hash_ids(raw))
    column = pa.chunked_array([pa.array(part, pa.uuid()) for part in (raw[::-1], [raw[1], None])])
    assert torch.equal(hash_ids(column[1:3]), hash_ids(raw))
    with pytest.raises(TypeError, match="value 3 is None"):
        hash_ids(column)


def test_an_array_keeps_its_shape_and_order_over_several_pieces():
    words = np.arange(140_000).astype(str).reshape(2, -1).T
    ids = hash_ids(words)
    assert (ids.shape, ids.dtype, len(ids.unique())) == (words.shape, torch.int64, words.size)
    assert ids[-1, 0] == hash_ids("69999")
    assert hash_ids([]).shape == (0,)


@pytest.mark.parametrize(
    "values", [["a", None], pa.array(["a", None]), ["a", 7], np.array(["a", np.nan], dtype=object)]
)
def test_what_is_not_text_is_refused_by_its_place(values):
    with pytest.raises(TypeError, match="value 1 is"):
        hash_ids(values)


def test_a_table_of_columns_is_refused_since_it_iterates_over_their_names():
    class Frame:
        columns = ("user", "item")

        def __iter__(self):
            return iter(self.columns)

    columns = {"user": ["a", "b", "c"], "item": ["x", "y", "z"]}
    for table in (columns, Frame(), pa.table(columns)):
        with pytest.raises(TypeError, match="pass one column"):
            hash_ids(table)


def test_binary_values_whose_last_zeros_numpy_has_dropped_are_refused():
    raw = [uuid.UUID(int=2**128 - 256).bytes, uuid.UUID(int=2**128 - 1).bytes]
    with pytest.raises(ValueError, match=r"view\('V16'\)"):
        hash_ids(np.array(raw))
    assert torch.equal(hash_ids(np.array(raw).view("V16")), hash_ids(raw))
    assert torch.equal(hash_ids(np.array(raw[1:])), hash_ids(raw[1:]))


def test_a_uint64_id_is_the_int64_with_its_bits():
    unsigned = torch.from_numpy(np.array([[2**64 - 1, 2**63, 5]], np.uint64))
    signed = torch.tensor([[-1, -(2**63), 5]])
    for kind in (ZCHEmbedding, ZCHEmbeddingBag):
        table = kind(10, 4, seed=0)
        assert torch.equal(table(unsigned), kind(10, 4, seed=0)(signed))
        assert table.contains(unsigned).all()
        assert table.metadata(unsigned)["held"].all()
        assert table.remove(unsigned[:, :2]) == 2
        table.import_rows(unsigned[0, :1], torch.ones(1, 4))
        assert table.contains(signed).tolist() == [[True, False, True]]
