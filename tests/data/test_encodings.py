"""How a file's bytes become text."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.rows import exchange

from kfp_finetune.data.files.source import DataFile
from kfp_finetune.settings import DataSettings

HEADER = "prompt,completion\n"
ASCII_ROW = "a plain question,a plain answer\n"
# Valid UTF-8 that looks like UTF-7, HZ, ISO-2022, a declared charset or a binary format.
DECOYS = [
    "+AGEAYgBj-",
    "+/v8-",
    "~{<:Ky2;S{#,NpJ)l6HK!#~}",
    "\x1b$B$3$s\x1b(B",
    "\x1b[31m",
    '<meta charset="shift_jis">\\~',
    '<meta charset="koi8-r">',
    "# coding: cp1251\n",
    "GIF89a",
    "Ã©",
]
# Text with many NULs is also valid UTF-16, so its encoding cannot be known.
CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")
TEXT = st.lists(st.sampled_from(DECOYS) | st.text(CHARACTERS), max_size=4).map("".join)


@pytest.fixture(scope="module")
def decode(tmp_path_factory):
    path = tmp_path_factory.mktemp("encodings") / "rows"

    def run(content):
        path.write_bytes(content)
        with DataFile(path, "rows", DataSettings(), bool).text() as text:
            return text.read()

    return run


@pytest.fixture
def read(tmp_path, show):
    def run(content, *arguments):
        (tmp_path / "rows").write_bytes(content)
        return show(tmp_path / "rows", *arguments)

    return run


@settings(max_examples=200)
@given(start=TEXT, gap=st.integers(0, 600) | st.just(300_000), end=TEXT, repeats=st.integers(1, 99))
@example(start="", gap=255, end="é", repeats=1)  # The character straddles two sampled blocks.
@example(start="a", gap=0, end="語", repeats=9999)  # The sample ends inside a character.
@example(start="", gap=20 << 20, end="é", repeats=1)
def test_valid_utf8_is_never_read_as_anything_else(decode, start, gap, end, repeats):
    text = start + "x" * gap + end * repeats

    assert decode(text.encode()) == text


@pytest.mark.parametrize("decoy", DECOYS)
def test_utf8_that_resembles_another_encoding_is_read_as_it_is(decode, decoy):
    assert decode(decoy.encode()) == decoy


@pytest.mark.parametrize(
    ("encoding", "prompt", "answer"),
    [
        ("cp1252", "crème brûlée", "It’s €4"),
        ("cp1250", "čaj je dobar", "piće"),
        ("cp1250", "żółw", "łódź mała"),
        ("cp1251", "жизнь", "люди"),
        ("cp1254", "Nasılsın", "iyi"),
        ("cp1257", "ačiū", "prašom"),
        ("cp932", "こんにちは", "世界"),
        ("mac-roman", "café", "thé"),
        ("utf-16", "水", "ψωμί"),
        ("utf-16-be", "water", "bread"),
        ("utf-32", "水", "🙂"),
    ],
)
def test_another_encoding_is_detected_and_logged(read, encoding, prompt, answer):
    status, rows, log = read(f"{HEADER}{prompt},{answer}\n".encode(encoding))

    assert (status, rows) == (0, [exchange(prompt, answer)])
    assert f"is read as {encoding}." in log


@pytest.mark.parametrize(("encoding", "text"), [("utf-8", "a"), ("utf-8", "é"), ("utf-8-sig", "é")])
def test_utf8_is_not_logged(read, encoding, text):
    assert "is read as" not in read(f"{HEADER}{text},b\n".encode(encoding))[2]


def test_windows_1252_is_detected_however_late_it_first_shows(decode):
    text = HEADER + ASCII_ROW * 100_000 + "crème brûlée,It’s €4\n"

    assert decode(text.encode("cp1252")) == text


def test_the_setting_overrules_detection(read):
    _, rows, log = read(f"{HEADER}café,thé\n".encode("cp1252"), "--encoding=cp1251")

    assert rows == [exchange("cafй", "thй")]
    assert "is read as cp1251." in log


def test_a_damaged_byte_after_the_sample_spoils_only_its_own_row(read):
    content = (HEADER + "déjà vu,très bien\n" * 300).encode() + b"a,\xff\n"

    assert "line 302: completion is not valid" in read(content)[2]
    assert read(content, "--on-bad-row=skip")[1] == [exchange("déjà vu", "très bien")] * 300


def test_a_file_that_is_cut_off_inside_a_character_is_still_utf8(read):
    assert "line 3: completion is not valid" in read(f"{HEADER}é,é\na,語".encode()[:-1])[2]


def test_a_damaged_byte_within_the_sample_spoils_only_its_own_row(read):
    content = f"{HEADER}éé,é\n".encode() + b"a,\xff\n"

    assert "line 3: completion is not valid" in read(content)[2]
    assert read(content, "--on-bad-row=skip")[1] == [exchange("éé", "é")]
