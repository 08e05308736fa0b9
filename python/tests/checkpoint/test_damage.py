"""Small files, cut or changed at every byte, give an error and never a crash."""

import io
import warnings

import pytest
import torch
from support.assemble import WRITERS
from support.common import run_forked
from support.compare import assert_same

import tensorlift

STATE = {"weight": torch.arange(6.0).view(2, 3), "step": torch.tensor(7)}


def fixture(form):
    data = WRITERS[form](STATE)
    # A tar file ends in padding, without which it is still whole.
    return data[: data.rindex(b"\1") + 1] if form == "tar" else data


@pytest.mark.parametrize("form", WRITERS)
def test_a_cut_at_any_byte_is_diagnosed(form):
    data = fixture(form)

    def job():
        for size in range(1, len(data)):
            # Before its signature at byte 257, a tar file could be anything.
            cause = "." if form == "tar" and size < 512 else "truncated"
            with pytest.raises(tensorlift.CorruptError, match=cause):
                tensorlift.load(io.BytesIO(data[:size]))

    run_forked(job)


@pytest.mark.parametrize("form", WRITERS)
def test_a_change_to_any_byte_is_an_error_or_harmless(form):
    data = fixture(form)
    has_checksums = data.startswith(b"PK")

    def job():
        warnings.simplefilter("ignore")
        for position in range(len(data)):
            for mask in (0x01, 0x80):
                changed = bytearray(data)
                changed[position] ^= mask
                try:
                    got = tensorlift.load(io.BytesIO(changed), "cpu")
                except (tensorlift.Error, UnicodeDecodeError):  # Text can become Python 2's bytes.
                    continue
                if has_checksums:
                    assert_same(got, STATE)

    run_forked(job)
