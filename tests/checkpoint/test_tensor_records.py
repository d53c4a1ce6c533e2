import io
import random
import zipfile

import torch

from harness.checkpoint.format.tensor_records import pieces_of

DTYPES = [
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int64,
    torch.uint8,
    torch.bool,
    torch.cfloat,
]


def test_torch_and_any_zip_reader_take_what_is_put_in_a_frame():
    draw = random.Random(0)
    for _ in range(150):
        shape = [draw.choice([0, 1, 2, 3, 70]) for _ in range(draw.randrange(4))]
        tensor = torch.randint(200, shape, generator=torch.Generator().manual_seed(draw.randrange(99)))
        pieces = pieces_of(tensor := tensor.to(draw.choice(DTYPES)))
        assert len(pieces) == (3 if tensor.numel() else 1)
        content = io.BytesIO(b"".join(pieces))
        torch.testing.assert_close(torch.load(content, weights_only=True), tensor, rtol=0, atol=0)
        assert zipfile.ZipFile(content).testzip() is None


def test_other_values_and_files_with_no_crc_are_left_to_torch():
    assert torch.load(io.BytesIO(*pieces_of((0.9, None)))) == (0.9, None)
    torch.serialization.set_crc32_options(False)
    try:
        (content,) = pieces_of(tensor := torch.arange(11.0 * 13 * 17).view(11, 13, 17))
    finally:
        torch.serialization.set_crc32_options(True)
    assert torch.equal(torch.load(io.BytesIO(content)), tensor)
