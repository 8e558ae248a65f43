"""GIPCOL's table, graph, split and scores."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wigseg import WigsegError
from wigseg.selection.features import Example
from wigseg.selection.gipcol import build_adjacency_matrix
from wigseg.selection.labels import AttributeObjectPair, Label, read_labels
from wigseg.selection.scores import score_pairs
from wigseg.selection.training import TrainingSettings, select_training_examples

PAIRS = st.sets(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1).map(sorted)


@pytest.fixture
def read_table(tmp_path):
    for name in ("images/a.jpg", "images/sub/b.JPG", "masks/a.png", "masks/hat.png", "masks/sub/b_mask.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    def read_table(content):
        (tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        labels = read_labels(tmp_path / "labels.csv", tmp_path / "images", tmp_path / "masks")
        return [(label.image_path.name, label.mask_path.name, *label.pair) for label in labels]

    return read_table


@pytest.mark.parametrize(
    "table",
    [
        "photo,attribute,object\na.jpg,suède,boots\nsub/b.JPG,light blue,skirt\n",
        "\ufeffPhoto;Attribute;Object\r\na;Suède;Boots\r\n;;\r\nsub\\b;light\xa0 blue ;skirt\r\n\r\n",
        'Spring range,,,\n\nobject,"price, net",attribute,File name\n'
        'boots,"1,5",sue\u0300de,a\nskirt,2,"light\nblue",sub/b',
        "photo,attribute,object\na\u200b,sue\u0300\u00adde,\u200eboots\u200d\0\n"
        "\u200b,,\nsub/b,light blue\u200b,skirt",
        'photo , attribute , object\n"a" , "suède" , "boots" \nsub/b , light blue , skirt',
        'photo\tattribute\tobject\tsize\na\tsuède\tboots\t12" wide\nsub/b\tlight blue\tskirt\t',
        "sep=\t\rphoto\tattribute\tobject\tmask\ra\tsuède\tboots\ta.png\r"
        "a\tsuède\tboots\rsub/b\tlight blue\tskirt\t\t",
    ],
)
def test_read_labels_spreadsheet_variants_give_same_labels(read_table, table):
    assert read_table(table) == [
        ("a.jpg", "a.png", "suède", "boots"),
        ("b.JPG", "b_mask.png", "light blue", "skirt"),
    ]


@pytest.mark.parametrize("attribute", ['12" wide', "#ff0000", "#1", "none", "\u0645\u06cc\u200c\u0631\u0648"])
def test_read_labels_unusual_attribute_is_kept(read_table, attribute):
    assert read_table(f"photo\tattribute\tobject\na\t{attribute}\that") == [
        ("a.jpg", "a.png", attribute, "hat")
    ]


def test_read_labels_mask_column_allows_several_objects(read_table):
    labels = read_table("photo,attribute,object,mask\na,red,coat,\na,felt,hat,hat.png")
    assert labels == [("a.jpg", "a.png", "red", "coat"), ("a.jpg", "hat.png", "felt", "hat")]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("photo,attribute,object\na,suède,boots".encode("cp1252"), "Save it as 'CSV UTF-8'"),
        ("photo,attribute,object\na,\x1b[32mred,hat", "line 2: .* control character"),
        ("a,suede,boots", "no row with the headings photo, attribute, object"),
        ("photo,attribute,object\n", "no rows"),
        ("photo,attribute,object,Object\na,b,c,d", "two columns name the object"),
        ("photo,attribute,object\na,black, white,boots", "line 2: has more cells than headings"),
        (
            "photo,attribute,object\na,,boots\nc,red,hat",
            "(?s)line 2: the attribute is missing.*line 3: there is no 'c'",
        ),
        ("photo,attribute,object\na,red,hat\na,red,coat", "line 3: a.png is already 'red hat'"),
        ('photo,attribute,object\na,red,"hat\nsub/b,red,coat\n', "line 2: .* never closed"),
        ('photo,attribute,object,note\na,red,hat,"big\nsub/b,red,coat,12" wide', "line 2: .* never closed"),
        *(
            (f"photo,attribute,object\na,{value},hat", "line 2: the attribute is missing")
            for value in (
                "#N/A",
                "#REF!",
                "#NAME?",
                "#DIV/0!",
                "#NV",
                "Err:502",
                "NULL",
                "NaN",
                "-",
                "\u200b",
            )
        ),
    ],
)
def test_read_labels_invalid_table_reports_line(read_table, table, message):
    with pytest.raises(WigsegError, match=message):
        read_table(table)


@given(PAIRS)
def test_build_adjacency_matrix_matches_dense_definition(pairs):
    adjacency = np.eye(9 + len(pairs))
    for index, (attribute, name) in enumerate(pairs):
        adjacency[np.ix_(*[[attribute, 4 + name, 9 + index]] * 2)] = 1
    expected = adjacency / np.sqrt(np.outer(adjacency.sum(0), adjacency.sum(0)))
    assert np.allclose(build_adjacency_matrix(torch.tensor(pairs), 4, 5).to_dense(), expected)


@given(PAIRS, st.integers(0, 99))
def test_select_training_examples_keeps_every_word_and_holds_out_images(pairs, seed):
    examples = [
        Example(Label(None, None, AttributeObjectPair(*pair)), str(image_index))
        for image_index in range(10)
        for pair in pairs
    ]
    training_examples = select_training_examples(examples, TrainingSettings(1, 1, 0, 0, 0.2, 0.4), seed)
    seen = Counter(example.label.pair for example in training_examples)
    assert set(seen.values()) == {8} and len({example.image_hash for example in training_examples}) == 8
    assert len(pairs) - len(seen) <= round(0.4 * len(pairs))
    assert all({pair[index] for pair in seen} == {pair[index] for pair in pairs} for index in (0, 1))


@given(st.integers(0, 999))
def test_score_pairs_matches_exhaustive_bias_search(seed):
    rng, seen = np.random.default_rng(seed), np.arange(6) < 4
    targets = np.arange(24) % 6
    # Even numbers, so that odd biases lie between all margins.
    similarity = 2.0 * rng.integers(0, 9, (24, 6)) + 6 * np.eye(6)[targets]
    is_correct = [(similarity + bias * ~seen).argmax(1) == targets for bias in range(-31, 33, 2)]
    seen_accuracy, unseen_accuracy = (
        np.array([row[group].mean() for row in is_correct]) for group in (seen[targets], ~seen[targets])
    )
    harmonic = [
        2 * s * u / (s + u) if s * u else 0 for s, u in zip(seen_accuracy, unseen_accuracy, strict=True)
    ]
    scores = score_pairs(similarity, targets, seen)
    assert scores[:4] == pytest.approx(
        (
            max(seen_accuracy),
            max(unseen_accuracy),
            max(harmonic),
            np.trapezoid(seen_accuracy, unseen_accuracy),
        )
    )
    at_bias = (similarity + scores.bias * ~seen).argmax(1) == targets
    s, u = at_bias[seen[targets]].mean(), at_bias[~seen[targets]].mean()
    assert 2 * s * u == pytest.approx(max(harmonic) * (s + u))
