"""Corrupted copies of valid files, for property tests."""

import re

from hypothesis import strategies as st

_INSERTED_TOKENS = [
    b"", b"null", b"NaN", b"1e999", b"-1", b"[]", b"{}", b'"', b'""', b"true", b",", b";", b"\n",
    b"\0", b"\xff", b"<", b"&", b"../", b"9" * 400,
]  # fmt: skip


@st.composite
def mutate_samples(draw, *samples):
    tokens = re.findall(rb'"[^"]*"|[\w.]+|\W', draw(st.sampled_from(samples)).encode())
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(tokens)))
        length = draw(st.sampled_from([0, 1, 1, 1, 2, 9]))
        tokens[start : start + length] = [draw(st.sampled_from(_INSERTED_TOKENS + tokens))]
    return b"".join(tokens)
