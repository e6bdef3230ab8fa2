"""What reading media really takes is charged before it is taken."""

import asyncio
import base64
import ctypes
import io
import itertools
import multiprocessing
import re
import threading
import tracemalloc
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image, PngImagePlugin

from minivllm import EngineArgs, RequestError
from minivllm.engine.media.decode import open_image
from minivllm.engine.media.embeds import read_embeds
from minivllm.engine.text.renderer import Renderer
from tests.engine.media.images.models import data_url, file_of, picture, saved_tensor
from tests.engine.media.images.test_reading import EMBEDS, PLAIN

SIDE = 1500


@pytest.fixture(scope="module")
def readers(qwen, idefics3):
    return {"qwen": reader_of(qwen), "idefics3": reader_of(idefics3)}


def reader_of(folder):
    return Renderer(EngineArgs(folder).create_engine_config().model_config).images


def placing(images, sources, charge, **options):
    return images.place([images.processor.token_id] * len(sources), sources, options, 10**6, charge)


def peak_growth(work):
    """Of the resident memory, which includes what Pillow and its libraries allocate."""

    def read(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    work()
    return read("VmHWM") - before


def blank(mode, kind, size=(SIDE, SIDE), **options):
    if options.get("save_all"):
        options["append_images"] = [Image.new(mode, size, "red")]
    return data_url(file_of(Image.new(mode, size), kind, **options))


def with_much_text():
    info = PngImagePlugin.PngInfo()
    for number in range(20):
        info.add_itxt(f"key{number}", "a" * 10**6 + "🫠", zip=True)
    return blank("RGB", "PNG", (64, 64), pnginfo=info)


CASES = {
    "png": ("qwen", lambda: blank("RGB", "PNG"), {}),
    "animated png": ("idefics3", lambda: blank("RGBA", "PNG", save_all=True, disposal=2), {}),
    "animated gif": ("qwen", lambda: blank("RGB", "GIF", save_all=True, disposal=2), {}),
    "animated webp": ("qwen", lambda: blank("RGBA", "WEBP", save_all=True, lossless=True), {}),
    "cmyk": ("qwen", lambda: blank("CMYK", "JPEG", progressive=True), {}),
    "thin": ("idefics3", lambda: blank("RGB", "PNG", (1, SIDE**2 // 2)), {}),
    "enlarged": (
        "qwen",
        lambda: blank("RGB", "PNG", (9, 9)),
        dict.fromkeys(("min_pixels", "max_pixels"), SIDE**2),
    ),
    "text chunks": ("qwen", with_much_text, {}),
    "escapes": ("qwen", lambda: blank("RGB", "PNG", (64, 64)) + "%0A" * 10**6, {}),
}


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
@pytest.mark.parametrize("case", CASES)
def test_the_charge_covers_the_peak(own_process, request, case):
    family, make, options = CASES[case]
    own_process.submit(check_peak, request.getfixturevalue(family), make(), options).result()


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
def test_the_charge_covers_an_image_that_gemma4_enlarges(own_process, gemma4):
    case = gemma4("causal"), blank("RGB", "PNG", (9, 9)), {"max_soft_tokens": 1120}
    own_process.submit(check_peak, *case, patch_size=16).result()  # the published size


@pytest.fixture(scope="module")
def own_process():
    """In a heap that other tests have left full of holes, the same work touches more pages."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


def check_peak(folder, source, options, patch_size=None):
    images, charges = reader_of(folder), []
    if patch_size:
        images.processor.hf_processor.patch_size = patch_size
    asyncio.run(placing(images, [file_of(picture(0))], lambda size: None))  # loads the libraries
    images.clear_cache()
    work = placing(images, [source], charges.append, **options)
    assert peak_growth(lambda: asyncio.run(work)) < max(itertools.accumulate(charges)) + 2**22


def test_a_large_picture_is_refused_before_it_is_decoded(readers, monkeypatch):
    source, charges = file_of(Image.new("1", (8100, 8100))), []

    def charge(size):
        if sum(charges) + size > 200 * 10**6:
            raise RequestError("Over the budget.", "messages")
        charges.append(size)

    monkeypatch.setattr(Image.Image, "load", lambda self: pytest.fail("It was decoded."))
    with pytest.raises(RequestError, match="Over the budget"):
        asyncio.run(placing(readers["qwen"], [source], charge))
    assert sum(charges) == 0


def test_users_share_no_cached_image(readers):
    images, source = readers["qwen"], file_of(picture(0))

    def place(user):
        charges, ids = [], [images.processor.token_id]
        _, (item,) = asyncio.run(images.place(ids, [source], {}, 10**6, charges.append, user))
        return item.digest, min(charges) < 0  # memory is borrowed only to decode

    (a, _), (b, was_decoded) = place("a"), place("b")
    assert (a != b, was_decoded, place("a")) == (True, True, (a, False))


def test_many_images_keep_only_their_results_charged(readers):
    sources, charges = [file_of(picture(seed, 600, 600)) for seed in range(8)], []
    _, items = asyncio.run(placing(readers["qwen"], sources, charges.append))
    assert sum(charges) == 2 * sum(len(item.arrays["pixels"].data) for item in items)
    assert max(itertools.accumulate(charges)) < 2 * max(charges)


def test_a_cancelled_request_ends_only_once_its_memory_is_free(readers, monkeypatch):
    images, charges = readers["qwen"], []
    began, may_end = threading.Event(), threading.Event()
    process = images.processor.process

    def slow(*arguments):
        began.set()
        may_end.wait(60)
        return process(*arguments)

    async def run():
        task = asyncio.create_task(placing(images, [file_of(picture(99))], charges.append))
        await asyncio.to_thread(began.wait, 60)
        task.cancel()
        done, _ = await asyncio.wait([task], timeout=0.05)
        may_end.set()
        await asyncio.wait([task])
        return done, task.cancelled(), sum(charges)

    monkeypatch.setattr(images.processor, "process", slow)
    assert asyncio.run(run()) == (set(), True, 0)


def test_opening_a_gif_allocates_no_frame():
    data = file_of(Image.new("P", (64, 64)), "GIF", disposal=2)
    assert Image.open(io.BytesIO(data)).dispose is not None
    assert open_image(data, PLAIN).dispose is None


def traced_peak(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_embeddings_take_under_three_times_their_text(monkeypatch):
    monkeypatch.setitem(EMBEDS.hf_fields, "hidden_size", 512)
    text = saved_tensor(torch.randn(2000, 512).bfloat16())
    assert traced_peak(lambda: read_embeds(text, EMBEDS)) < 3 * len(text)

    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for number in range(10_000):
            archive.writestr(str(number), "")
    text = base64.b64encode(file.getvalue()).decode()

    def read_many_files():
        with pytest.raises(RequestError, match="one dense tensor"):
            read_embeds(text, EMBEDS)

    assert traced_peak(read_many_files) < 3 * len(text)
